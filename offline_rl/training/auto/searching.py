"""`Search`: plans and runs the trials of `Auto`, and reports on them."""

import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from offline_rl.checkpoints.folder import REPORT, RunFolder
from offline_rl.core import page
from offline_rl.core.addresses import joined
from offline_rl.core.errors import UserError
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.evaluation import sources
from offline_rl.evaluation.support import FEWEST_EPISODES
from offline_rl.inference.loading import load_policy
from offline_rl.training.auto import judging, trials
from offline_rl.training.auto.candidates import CLONE, Candidate, Facts
from offline_rl.training.auto.judging import Judgement
from offline_rl.training.auto.trials import Train, Trial
from offline_rl.training.request import prepared_once, read_again
from offline_rl.training.settings import Settings

# These are for the final run alone.
_FINAL_ONLY = (
    "steps", "max_seconds", "stop_return", "num_learners", "scaling", "eval_every", "eval_parallel",
    "online_steps", "callback", "progress",
)  # fmt: skip
_PILOT_UPDATES = 60
# The share of a time budget that goes on updates, and the most that it may multiply them by.
_TRAINING_SHARE, _MOST_STRETCH = 0.65, 5
_STEPS_TO_STRETCH = 200_000
# The final run plans to use this share of the time that is left, since its pace may drop.
_FINAL_SHARE = 0.85
# Judging takes time in proportion to the steps, so a larger log gives a sample of its episodes.
_STEPS_JUDGED, _FEWEST_JUDGED_EPISODES = 200_000, 200


class Search:
    """The trials of one `Auto` run, on data that is prepared once."""

    def __init__(
        self,
        train: Train,
        data: Dataset,
        folder: RunFolder,
        given: Mapping[str, Any],
        settings: Settings,
        tell: Callable[[str], None],
    ) -> None:
        self._train, self._data, self._folder = train, data, folder
        self._settings, self._tell, self._progress = settings, tell, given["progress"]
        self._shared = {name: given[name] for name in given.keys() - set(_FINAL_ONLY)}
        self._root = joined(folder.absolute_address, "trials")
        self._reading = prepared_once(data, joined(self._root, "data"), settings.memory_budget)
        self.facts = Facts.of(source_of(read_again(self._reading)))
        # Why each candidate that was dropped could not be trained.
        self._refusals: dict[str, str] = {}
        # By candidate: the samples a second of its trials.
        self._paces: dict[str, float] = {}

    @property
    def _parts(self) -> list[tuple[float, int] | None]:
        """What each candidate's trials train on. There are none if nothing could judge them."""
        if self._settings.env is not None:
            return [None]
        if self.facts.episodes < FEWEST_EPISODES or self._settings.goals:
            return []
        if not self.facts.has_rewards:
            return [(0.8, 0)]
        return [(0.5, 0), (0.5, 1)] if source_of(self._data).schema.ordered else []

    @property
    def _may_stretch(self) -> bool:
        """Whether to spend a time budget on more updates. They would overfit a small log."""
        return self.facts.steps >= _STEPS_TO_STRETCH and not self._settings.steps

    def updates(self, found: Mapping[str, Candidate], began: float) -> dict[str, int]:
        """Each candidate's updates on all the data. A time budget scales them all alike."""
        wanted = {name: self._settings.steps or each.updates for name, each in found.items()}
        if not self._settings.max_seconds:
            return wanted
        pilots = [
            Trial(
                name,
                joined(self._root, f"pilots/{name}"),
                None,
                each._replace(updates=_PILOT_UPDATES),
            )
            for name, each in found.items()
        ]
        self._tell("Timing the candidates")
        self._folder.storage.discard_folder(f"{self._folder.path}/trials/pilots")
        # The first updates also compile, so only the last third is timed.
        seconds = {
            name: wanted[name] * found[name].algorithm.batch_size / pace
            for name, pace in self._run(pilots, log_every=_PILOT_UPDATES // 3).items()
        }
        share = 1 if self._settings.env is not None else self.facts.trial_share
        needed = len(self._parts) * share * sum(seconds.values()) + max(seconds.values())
        left = self._settings.max_seconds - (time.monotonic() - began)
        factor = min(_TRAINING_SHARE * left / needed, _MOST_STRETCH if self._may_stretch else 1)
        return {name: max(_PILOT_UPDATES, round(factor * wanted[name])) for name in seconds}

    def final_updates(self, name: str, usual: Candidate, planned: int, began: float) -> int:
        """The winner's updates: as planned, or more if the search has left time over."""
        settings = self._settings
        if not settings.max_seconds or settings.online_steps or name not in self._paces:
            return planned
        left = settings.max_seconds - (time.monotonic() - began)
        affordable = _FINAL_SHARE * left * self._paces[name] / usual.algorithm.batch_size
        most = (
            _MOST_STRETCH * usual.updates if self._may_stretch else settings.steps or usual.updates
        )
        return max(planned, min(most, round(affordable)))

    def judged(self, found: Mapping[str, Candidate]) -> Judgement:
        """Runs the trials, judges them, and writes the report."""
        planned = [
            Trial(name, joined(self._root, f"{name}-{number}"), part, self._for_part(each, part))
            for name, each in found.items()
            for number, part in enumerate(self._parts, 1)
        ]
        if planned:
            self._tell(f"Trying {', '.join(found)}")
        self._paces = self._run(planned)
        policies: dict[str, list[Any]] = {name: [] for name in self._paces}
        for trial in planned:
            if trial.name in policies:
                policies[trial.name].append(load_policy(trial.out, model=self._own_encoder))
        judgement = self._judge(policies)
        self._write_report(found, policies, judgement)
        return judgement

    def clean_up(self) -> None:
        for name in ("data", "pilots"):
            self._folder.storage.discard_folder(f"{self._folder.path}/trials/{name}")

    def _for_part(self, candidate: Candidate, part: tuple[float, int] | None) -> Candidate:
        if part is None:
            return candidate
        return candidate._replace(updates=max(1, round(self.facts.trial_share * candidate.updates)))

    @property
    def _own_encoder(self) -> Any:
        encoder = getattr(self._shared.get("model"), "encoder", self._shared.get("model"))
        return None if isinstance(encoder, str) else encoder

    def _run(self, planned: list[Trial], **more: Any) -> dict[str, float]:
        """The samples a second of each candidate whose trials all finished."""
        outcomes = trials.run_all(
            self._train, planned, self._reading, self._shared | more, self._tell
        )
        paces: dict[str, float] = {}
        for trial in planned:
            outcome = outcomes[trial.out]
            if isinstance(outcome, str):
                self._refusals[trial.name] = outcome
            else:
                paces[trial.name] = min(outcome, paces.get(trial.name, outcome))
        if CLONE in self._refusals or (planned and paces.keys() <= self._refusals.keys()):
            raise UserError(self._refusals[planned[0].name])
        return {name: each for name, each in paces.items() if name not in self._refusals}

    def _judge(self, policies: judging.Policies) -> Judgement:
        settings = self._settings
        if not policies:
            otherwise = "" if settings.goals else f", or {FEWEST_EPISODES} whole episodes"
            return Judgement(CLONE, f"Judging others needs an environment{otherwise}.", {})
        if settings.env is not None:
            return judging.in_env(policies, settings.env, settings.seed, self._progress)
        if self.facts.has_rewards:
            source = sources.within_budget(self._to_judge_on(), settings.memory_budget)
            return judging.on_rewards(policies, source, self._progress)
        held_out = trials.part_of(read_again(self._reading), (0.8, 1))
        return judging.as_clones(policies, sources.within_budget(held_out, settings.memory_budget))

    def _to_judge_on(self) -> Dataset:
        share = max(_STEPS_JUDGED / self.facts.steps, _FEWEST_JUDGED_EPISODES / self.facts.episodes)
        # With the trials' seed, the sample would lie within one of their halves.
        return self._data if share >= 1 else self._data.split(share, seed=1)[0]

    def _write_report(
        self, found: Mapping[str, Candidate], policies: judging.Policies, judgement: Judgement
    ) -> None:
        from offline_rl.evaluation import report

        # What follows a refusal's first sentence is advice for those who chose the algorithm.
        refusals = {name: why.partition(". ")[0] for name, why in self._refusals.items()}
        results = dict.fromkeys(found, "not tried") | refusals | judgement.results
        body = [
            page.tag("h2", "What was tried"),
            page.table(["Candidate", "Result"], results.items()),
        ]
        if judgement.comparison is not None:
            ranked = [policies[each["name"]][0] for each in judgement.comparison["policies"]]
            body += report.sections(judgement.comparison, ranked, None, None)
        verdict = f"Auto chose {judgement.chosen}. {judgement.why}"
        with tempfile.TemporaryDirectory() as scratch, self._folder.writing():
            report.write_page(Path(scratch, REPORT), "Choosing an algorithm", verdict, body)
            content = Path(scratch, REPORT).read_bytes()
            self._folder.storage.put(f"{self._folder.path}/{REPORT}", content)
