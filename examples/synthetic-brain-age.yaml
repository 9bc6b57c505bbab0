# For the three synthetic sites that `neurofed demo --sites-only` writes.
name: synthetic-brain-age
input: {modality: T1w, preprocess: none, voxel_mm: 5, shape: [32, 40, 32]}
label: age
model: sfcn
rounds: 100
sites: [north, south, west]
