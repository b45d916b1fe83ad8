"""Simulated users of the ticket router, who write in a language that its labelled rows do not have.

python simulated_users.py ADDRESS LANGUAGE

They like a right answer and correct a wrong one, and go on until a version that has learnt from them is the champion.
"""

import random
import sys
import time
from collections import defaultdict
from statistics import fmean

import httpx

COMPLAINTS = {
    "finnish": {
        "accounts": ["Unohdin salasanani.", "En pääse kirjautumaan."],
        "billing": ["Lasku on liian suuri.", "Haluan rahani takaisin."],
        "repairs": ["Laite on rikki.", "Moottori ei käynnisty."],
        "shipping": ["Lähetys on myöhässä.", "Kuriiri ei tullut."],
    },
    "turkish": {
        "accounts": ["Şifremi unuttum.", "Profilim kilitlendi."],
        "billing": ["Ücret çok yüksek.", "Para iadesi istiyorum."],
        "repairs": ["Cihaz bozuldu.", "Ürün bozuk."],
        "shipping": ["Kargo gecikti.", "Kurye gelmedi."],
    },
}
TICKETS_A_ROUND, PAUSE_SECONDS = 40, 15


def send_ticket(server: httpx.Client, complaints: dict[str, list[str]]) -> tuple[int, bool]:
    """Returns the version that answered, and whether it was right."""
    team = random.choice(list(complaints))
    ticket = {"role": "user", "content": f"#{random.randrange(10_000)}\n\n{random.choice(complaints[team])}"}
    reply = server.post("chat/completions", json={"model": "nudgeflow", "messages": [ticket]}).raise_for_status()
    is_right = reply.json()["choices"][0]["message"]["content"] == team
    said = {"score": 1} if is_right else {"correction": team}
    server.post("feedback", json={"id": reply.json()["id"], **said}).raise_for_status()
    return int(reply.headers["x-nudgeflow-version"]), is_right


def main(address: str, language: str) -> None:
    first_champion = None
    with httpx.Client(base_url=address, timeout=600) as server:
        while True:
            answers = defaultdict(list)
            for _ in range(TICKETS_A_ROUND):
                version, is_right = send_ticket(server, COMPLAINTS[language])
                answers[version].append(is_right)
            print("; ".join(f"version {number}: {fmean(each):.0%} right" for number, each in sorted(answers.items())))
            champion = min(answers)  # a canary is newer
            first_champion = first_champion or champion
            if champion != first_champion and fmean(answers[champion]) >= 0.75:
                return print(f"Version {champion} has learnt {language.title()}, and is the champion.")
            time.sleep(PAUSE_SECONDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
