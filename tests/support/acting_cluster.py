"""A simulated cluster whose verdicts are acted on."""

from benchmarks.shares import Shares
from stallwatch.config.settings import Settings
from stallwatch.detector.pipeline import Pipeline
from stallwatch.detector.remediation.controller import RemediationController
from stallwatch.detector.store import ActionStore, Database
from stallwatch.protocol.batch import CheckpointStatus
from tests.support.cluster import Cluster


class Acting(Cluster):
    def __init__(self, folder, nodes=4, warm_up_seconds=12, owners=0, **settings):
        """With `owners`, so many other detectors analyse the jobs."""
        super().__init__(nodes)
        settings = Settings(mode="auto", **settings)
        self.pipeline, self.controller = (
            Pipeline(settings),
            RemediationController(settings, ActionStore(Database(folder))),
        )
        self.shares = Shares(self.pipeline, 2, owners=owners, settings=settings) if owners else None
        self.extras = lambda rank: {"saver": CheckpointStatus(step=50, saved_step=40, saved_age=600)}
        tick = self.pipeline.tick
        self.pipeline.tick = lambda now: (tick(now), self._act(now))
        self.train(warm_up_seconds)

    def _act(self, now):
        self.controller.tick(self.pipeline.cluster_view(self.controller.action_log, now))

    @property
    def out(self):
        return self.controller.action_log.nodes_out
