# `adapt cls --backbone resnet18 --size small --method plda`, as a config to benchmark.
compose = dict(task="cls", network="light", method="plda", size="small")
