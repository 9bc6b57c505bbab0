# The paper's first step: brain age, trained as FLightcase trains it. Each site needs a GPU.
# Take `protocol` out for NeuroFed's own recipe.
name: 1-brain-age
input: {modality: T1w}
label: age
model: densenet121
protocol: flightcase
rounds: 100
