"""What each role may say to a coordinator. A client checks this too, to fail early."""

from typing import get_args

from moorage_protocol.model.keys import Key, Role
from moorage_protocol.wire import messages as m

_FLEET = {m.GetStatus, m.GetWorkers, m.GetJobs}
_LOOKING = {
    *_FLEET,
    m.GetTenants,
    m.GetPools,
    m.GetJob,
    m.GetExplanation,
    m.GetActivity,
    m.GetUsage,
    *get_args(m.ProofRequest),
    m.SurveyHead,
    m.SurveyCluster,
    m.SurveyFleet,
    m.SurveyWorker,
    m.SurveyClasses,
    m.SurveyQueue,
    m.SurveyJobs,
    m.SurveyJob,
    m.SurveyModels,
    m.SurveyRunning,
    m.SurveyHistory,
}
_WORKING = {
    m.Define,
    m.Submit,
    m.SubmitRange,
    m.Rerun,
    m.Relay,
    *get_args(m.JobRequest),
    m.Watch,
    m.Fetched,
    m.Awaiting,
    *get_args(m.SecretRequest),
    m.Follow,
    m.WatchTargets,
    m.Cancel,
    m.GetOutput,
    m.SurveyContents,
}
_OF_ALL_TENANTS = {m.SurveyEvents, m.SurveyEvent, m.GetKeys, m.GetBatches}
_ALLOWED: dict[Role, set[type]] = {
    "client": {*_LOOKING, *_WORKING, m.CloseSession, m.ParkSession, m.ResumeSession, m.Erase},
    "auditor": {*_LOOKING, *_OF_ALL_TENANTS},
    "worker": {*_FLEET, m.Drain},
}
_PURPOSES: dict[Role, str] = {
    "client": "submit and look at its tenant's work",
    "auditor": "read the log, but no payloads, and change nothing",
    "worker": "run workers, and list and drain its own",
}


def objection(key: Key | None, message: m.Message) -> str:
    """Why the key may not send this. Without a key, a peer has come by the owner's socket."""
    if key is None or key.role == "admin":
        return ""
    kind = type(message.question if isinstance(message, m.Ask) else message)
    if kind not in _ALLOWED[key.role]:
        return f"the key {key.name} has the role {key.role}, which may only {_PURPOSES[key.role]}"
    if key.tenant and kind in _OF_ALL_TENANTS:
        return f"the key {key.name} is confined to the tenant {key.tenant}, and this shows all"
    return ""
