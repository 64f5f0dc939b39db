# `adapt det --backbone resnet18 --size small --method plda`, as a config to benchmark.
compose = dict(task="det", network="light", method="plda", size="small")
