"""The rule by which both sides of a reference test make weights and inputs. See its README."""

import zlib

import numpy as np
import torch


def generate_noise(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)


def generate_official_tensor(name, shape):
    if name.endswith("num_batches_tracked"):
        return torch.tensor(0)
    z = generate_noise(name, shape)
    if name.endswith("running_var"):
        z = 1 + 0.1 * abs(z)
    elif len(shape) > 1:
        z = z / np.sqrt(np.prod(shape[1:]))
    else:
        z = 0.1 * z + name.endswith("weight")
    return torch.from_numpy(z).float()


def generate_noise_tensor(name, shape):
    return torch.from_numpy(generate_noise(name, shape)).float()


def load_official_weights(module, prefix, renamed=None):
    """``renamed`` maps mmplda's key prefixes to the official ones. The first match counts."""

    def get_official_key(key):
        start = next((name for name in renamed or {} if key.startswith(name)), None)
        return key if start is None else renamed[start] + key.removeprefix(start)

    state = module.state_dict()
    module.load_state_dict(
        {
            key: generate_official_tensor(prefix + get_official_key(key), state[key].shape)
            for key in state
        }
    )


def compute_total_norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).double().norm().item()
