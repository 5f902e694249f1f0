"""All that is served, each part behind its own check."""

from functools import partial

from starlette.applications import Starlette
from starlette.routing import Mount

from moorage.web import dashboard
from moorage.web.access import Hardened, WebAuth, digest
from moorage.web.cluster_source import ClusterSource
from moorage.web.config import WebConfig
from moorage.web.discard_body import Drained
from moorage.web.monitoring import routes as monitoring
from moorage.web.openai.keep_warm import WarmModel
from moorage.web.openai.routes import Api
from moorage.web.openai.start_check import check_models
from moorage.web.openai.traffic import Traffic
from moorage.web.openai.turn_client import TurnClients
from moorage.web.status_cache import StatusCache


class WebApplication:
    """`app` serves it; its `warm_models` are tasks to run beside that."""

    def __init__(self, cluster: ClusterSource, config: WebConfig, token: str, port: int) -> None:
        status_cache, clients, traffic = StatusCache(cluster), TurnClients(cluster), Traffic()
        self.check_models = partial(check_models, config, clients)
        self.api = Api(config, cluster, clients, traffic)
        self.warm_models = [
            WarmModel(served, tenant, status_cache, clients)
            for served in config.models.values()
            for tenant in served.kept_for
        ]
        pages = dashboard.app(status_cache)
        scraper = config.metrics_token or digest(token)
        routes = [
            *monitoring.routes(status_cache, self.warm_models, traffic, scraper),
            Mount("/v1", self.api.app),
            Mount("", WebAuth(pages, token, port, [config.host, *config.hosts])),
        ]
        self.app = Drained(Hardened(Starlette(routes=routes)))
