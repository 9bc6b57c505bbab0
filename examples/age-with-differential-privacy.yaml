# Large batches and few steps lose least to the noise. This suits sites of about 150 training people.
name: age-with-differential-privacy
input: {modality: connectome, atlas: ho}
label: age
model: mlp
rounds: 20
training: {batch_size: 150, learning_rate: 0.01}
privacy: {epsilon: 8}
