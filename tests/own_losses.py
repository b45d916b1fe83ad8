"""Losses as a user would write them."""


def divided_by_the_limit(batch):
    return batch.reduce(-batch.advantages_BT * batch.logprobs_BT, "max-length")
