import itertools

from mmplda.data.pairing import PairSampler
from mmplda.registry import DATASETS


def test_epochs_are_distinct_permutations(data_options):
    dataset = {
        "type": "mmplda.SegFolder",
        "scale": (64, 48),
        "root": str(data_options.source),
        "classes": data_options.classes,
    }
    pairs = DATASETS.build(
        {"type": "mmplda.DomainPairs", "source": dataset, "target": dataset, "crop_size": (8, 8)}
    )
    orders = set()
    for domain, epoch in itertools.product(("source", "target"), range(3)):
        names = [pairs[0, 4 * epoch + i][domain]["data_samples"].name for i in range(4)]
        assert sorted(names) == ["0", "1", "2", "3"]
        orders.add(tuple(names))
    assert len(orders) > 3
    assert "gt_sem_seg" not in pairs[0, 0]["target"]["data_samples"]


def test_processes_interleave_pairs_from_resume_offset(monkeypatch):
    sampler = PairSampler(range(5))
    sampler.seek(seed=9, pairs_done=100)
    monkeypatch.setattr("mmplda.data.pairing.get_dist_info", lambda: (1, 3))
    assert list(itertools.islice(sampler, 3)) == [(9, 301), (9, 304), (9, 307)]
