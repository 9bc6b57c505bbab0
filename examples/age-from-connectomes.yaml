# Sites in the cc200, ho and aal atlases. Make the maps first, with `neurofed atlas fit`.
name: age-from-connectomes
input: {modality: connectome, atlas: cc200, maps: [ho-to-cc200.map, aal-to-cc200.map]}
label: age
model: ridge
