# The paper's second step: from brain age to the SDMT score, where only the last layer learns.
name: 2-sdmt-shallow
input: {modality: T1w}
label: sdmt
model: densenet121
protocol: flightcase
init: 1-brain-age  # your newest run of that name, or a run's folder
transfer: shallow
rounds: 100
