# DenseNet121 on a grid coarse enough for a CPU.
name: brain-age-coarse
input: {modality: T1w, voxel_mm: 5, shape: [32, 40, 32]}
label: age
model: densenet121
rounds: 30
