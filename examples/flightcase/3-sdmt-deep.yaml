# The paper's second step: from brain age to the SDMT score, where every layer learns.
name: 3-sdmt-deep
input: {modality: T1w}
label: sdmt
model: densenet121
protocol: flightcase
init: 1-brain-age  # your newest run of that name, or a run's folder
transfer: deep
rounds: 100
