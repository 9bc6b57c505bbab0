# Brain age for small cohorts, on any two cores.
name: brain-age-cpu
input: {modality: T1w, voxel_mm: 2.5, shape: [62, 74, 66]}
label: age
model: morphometry
rounds: 100
