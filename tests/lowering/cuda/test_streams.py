import random

from cinn.lowering.cuda.schedule.streams import COMMUNICATION, MAX_STREAMS, assign


def test_a_chain_stays_on_one_stream_and_independent_steps_spread():
    assert assign([set(), {0}, {1}], ()) == ([0, 0, 0], [[], [], []])
    assert sorted(assign([set()] * MAX_STREAMS, ()).streams) == list(range(MAX_STREAMS))


def test_streams_and_waits_imply_every_dependency():
    for seed in range(200):
        rng = random.Random(seed)
        after = [set(rng.sample(range(number), min(number, rng.randint(0, 3)))) for number in range(25)]
        pinned = set(rng.sample(range(25), 5))
        transfers = set(rng.sample(sorted(pinned), 2))
        streams, waits = assign(after, pinned, transfers)
        finished, last = [], {}
        for number, stream in enumerate(streams):
            direct = [*waits[number], *([last[stream]] if stream in last else [])]
            finished.append(set(direct).union(*(finished[step] for step in direct)))
            last[stream] = number
            assert after[number] <= finished[number]
            assert stream == 0 or number not in pinned - transfers
            assert (stream == COMMUNICATION) == (number in transfers)
