# Connectomes from sites with different scanners and ages. The report says who gains by joining.
name: unequal-sites
input: {modality: connectome, atlas: cc200}
label: age
model: ridge
harmonise: combat
compare: single
