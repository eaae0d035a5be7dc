"""Pins seed derivation. A failure means that seeded runs no longer reproduce those of earlier releases."""

from noisyrl.framework.seeding import SeedName, derive_seed

EXPECTED_SPAWN_KEYS = {
    "AGENT": 646683805,
    "BONUS": 2677571450,
    "CONFIRMATION": 1211961916,
    "DRIVER": 291929305,
    "ENVS": 3751592177,
    "EVALUATION": 321103221,
    "EXPLORER": 3892292846,
    "EXPLORER_LEARNER": 1639343167,
    "VALIDATION": 1347160907,
    "GLOBALS": 1867978778,
    "INSPECTION": 4193334405,
    "LEARNER": 149895220,
    "MINIBATCHES": 3945930466,
    "NETWORK": 1619298236,
    "NOISE_PROBE": 1418202336,
    "NOISE_TABLE": 1979706508,
    "POLICY": 4034725142,
    "PREDICT": 2361804312,
    "REPLAY": 3644323058,
    "RESET_STEPS": 1185531972,
    "TESTER": 4233123397,
    "USER_EVALUATION": 3651061164,
}


def test_every_seed_name_has_its_pinned_spawn_key():
    assert {name.name: derive_seed(0, name).spawn_key[0] for name in SeedName} == EXPECTED_SPAWN_KEYS


def test_derived_seed_generates_the_pinned_state():
    assert derive_seed(7, SeedName.TESTER, 3).generate_state(2).tolist() == [2864774791, 4150028241]
