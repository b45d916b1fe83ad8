"""The settings are read from the models, so a new one fails these tests until tests/every_setting.py classifies it."""

from every_setting import (
    ENVIRONMENTS,
    EVERY_SECTION,
    KEYED,
    OUTSIDE_KEYS,
    THROUGH_THE_DATA,
    all_models,
    changes,
    names,
    own_settings,
    recipes,
)


def test_every_setting_is_classified_once():
    existing = [f"{model.__name__}.{name}" for model in all_models() for name in own_settings(model)]
    assert sorted(existing) == sorted([*names(KEYED), *names(OUTSIDE_KEYS), *names(THROUGH_THE_DATA)])


def test_the_keyed_settings_and_no_others_reach_a_key():
    seen, keyed = set(), set()
    for params in (EVERY_SECTION, *({"data": {}, "environment": each} for each in ENVIRONMENTS)):
        before, changed = recipes(params), changes(params, seen)
        keyed |= {name for name, variants in changed.items() if any(recipes(each) != before for each in variants)}
        seen |= set(changed)
    assert seen == names(KEYED) | names(OUTSIDE_KEYS) | names(THROUGH_THE_DATA)
    assert keyed == names(KEYED)
