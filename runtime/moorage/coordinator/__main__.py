from moorage.coordinator.daemon import serve
from moorage_protocol.home import Home
from moorage_protocol.processes import CoordinatorPlan, run_plan

run_plan(CoordinatorPlan, lambda plan: serve(Home(plan.dir), plan.terms, plan.parent))
