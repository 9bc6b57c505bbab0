# DenseNet121 on the full grid: 130³ voxels of 1.4 mm. Each site needs a GPU.
name: brain-age
input: {modality: T1w}
label: age
model: densenet121
rounds: 100
