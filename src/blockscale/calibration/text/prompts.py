"""Openings from which a model writes its own calibration text: mostly prose, as most text is."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Opening(NamedTuple):
    text: str
    is_request: bool  # a user's turn in a chat


def _items(text: str) -> list[str]:
    return [" ".join(item.split()) for item in text.split("|")]


_SUBJECTS = _items("""
    the Byzantine navy | the Battle of Jutland | the Ming dynasty | the Irish Civil War | the Mali Empire |
    the siege of Vienna | the Panama Canal | Durham Cathedral | the Trans-Siberian Railway | the Zambezi |
    the city of Valparaíso | the Faroe Islands | the 1935 Atlantic hurricane season | the snow leopard |
    the barn owl | edible fungi | coral reefs | photosynthesis | the immune system | tuberculosis |
    tungsten | the moons of Saturn | plate tectonics | prime numbers | the steam turbine | early computers |
    bebop | Italian opera | the Beatles' later albums | silent film | the television sitcom |
    role-playing video games | Dutch painting | Norse mythology | Buddhism in Japan | the Victorian novel |
    Persian poetry | Test cricket | the 1970 World Cup | college basketball | the Supreme Court |
    women's suffrage | central banks | the cotton trade | the Australian Army | the state highway system |
    Stoic philosophy | the Bantu languages
""")
_NAMES = _items("""
    Margaret Ellison | Henry de Vaux | Tomás Aguilar | Ingrid Solberg | Kwame Boateng | Li Wenhua |
    John Pruitt | Anna Kowalczyk | Rajiv Menon | Sir Edmund Harcourt | Yusuf Demir | Claire Beaumont |
    Kenji Morita | Ruth Adler
""")
_PLACES = _items("""
    Glasgow | Ohio | Nairobi | São Paulo | Queensland | Manila | Bavaria | Ontario | Cairo | Kerala |
    Texas | Kyiv
""")
_TASKS = _items("""
    parse a configuration file | merge two sorted lists | retry a failed request | find the shortest path |
    count the words in a file | cache recent results | validate a date | multiply sparse matrices
""")

_ENCYCLOPEDIA = (
    "{Subject}\n\nFrom the encyclopedia.",
    "{Subject}\n\nHistory\n\nIn {year},",
    "== Background ==\n\nAccounts of {subject}",
    "Historians disagree about {subject}. According to",
    "{Subject}: an overview\n\nThe",
    "{name} (born {day} March {year}) is a",
    "{name}, who died in {year}, was",
    "Early life and career\n\n{name} was born in {place}, the",
    "Reception\n\nOn its release in {year}, the",
    "The {day}th Infantry Brigade was raised in {place} in {year}. During",
    "The song was written by {name} and recorded in {year} for",
    "The episode, directed by {name}, first aired on",
    "The species was first described by {name} in {year}. It",
    "In the {year} season, the team from {place}",
    "Construction began in {place} in {year}, and",
    "The storm formed on August {day}, {year}, and",
)
_NEWS = (
    "{place} (Monday) - Officials",
    "A report on {subject}, published this week,",
    "{name}, who resigned on Friday, told reporters in {place} that",
    "Shares fell {day} percent after",
    "Review: a new book by {name} about {subject}",
    "Police in {place} said",
)
_OTHER_PROSE = (
    "Chapter {day}\n\nIt was nearly dark when {name}",
    '"You never told me about {place}," said {name}.',
    "I first became interested in {subject} when",
    "Abstract. We examine {subject}",
    "Dear {name},\n\n",
    "Problem {day}. Let x be",
    "This guide explains how to {task}.",
)
_CODE = (
    '"""Helpers to {task}."""\n\nimport',
    "/* How to {task}. */\n#include <",
    "// {task}\nexport function",
    "/// Used to {task}.\npub fn",
    "-- Monthly sales in {place}\nSELECT",
    "#!/bin/sh\n# {task}\n",
)
_REQUESTS = (
    "Tell me about {subject}.",
    "Write a Python function to {task}, and explain it.",
    "I have {day} days in {place}. What should I do?",
    "Write a short story about {name}.",
    "A shop sells {day} boxes a day. How long does it take to sell {year}? Show your steps.",
    "What do people often get wrong about {subject}?",
)
_OTHER_LANGUAGES = (
    "Im Jahr {year} wurde die Stadt",
    "En {year}, le gouvernement a décidé de",
    "La historia de la región comienza en {year}, cuando",
    "Nel {year} la città divenne",
    "Em {year}, os pesquisadores descobriram que",
    "В {year} году был основан",  # noqa: RUF001
    "{year}年，科学家发现",  # noqa: RUF001
    "{year}年、東京で",
    "{year}년에 한국에서는",
    "في عام {year} بدأت",
)
# Taken in turn, so that even a short text has this balance.
_ROTATION: tuple[tuple[str, ...], ...] = (
    *(_ENCYCLOPEDIA, _NEWS, _ENCYCLOPEDIA, _REQUESTS, _ENCYCLOPEDIA, _OTHER_PROSE, _CODE),
    *(_ENCYCLOPEDIA, _NEWS, _ENCYCLOPEDIA, _OTHER_LANGUAGES, _ENCYCLOPEDIA, _OTHER_PROSE, _ENCYCLOPEDIA),
)


def openings(random: np.random.Generator) -> Iterator[Opening]:
    """Without end."""

    def dealt(items: Sequence[str]) -> Iterator[str]:
        while True:
            yield from (items[index] for index in random.permutation(len(items)))

    decks = {kind: dealt(kind) for kind in _ROTATION}
    blanks = zip(*map(dealt, (_SUBJECTS, _NAMES, _PLACES, _TASKS)), strict=True)
    for kind, (subject, name, place, task) in zip(itertools.cycle(_ROTATION), blanks):
        text = next(decks[kind]).format(
            subject=subject,
            Subject=subject[0].upper() + subject[1:],
            name=name,
            place=place,
            task=task,
            year=random.integers(1850, 2020),
            day=random.integers(4, 21),
        )
        yield Opening(text, kind is _REQUESTS)
