use super::machines::{Cluster, MachineFacts, Pool, ProbeRequest};
use super::{Plan, Request};
use crate::error::{Failure, Result, TextFile};
use crate::host::{Host, machine};
use crate::recipe::Recipe;

fn try_plan(text: &str, request: &Request, cluster: Option<&dyn Cluster>) -> Result<Plan> {
    let recipe = Recipe::parse(&TextFile { path: "mlb.toml".into(), text: text.into() })?;
    Plan::new(&recipe, request, &Host::default(), cluster)
}

/// The plan of a recipe's default targets.
pub(crate) fn plan(text: &str) -> Plan {
    try_plan(text, &Request::default(), None).unwrap()
}

fn titles(plan: &Plan) -> Vec<&str> {
    plan.nodes.iter().map(|node| &*node.title).collect()
}

const DIAMOND: &str = "[params]\nv = '1'\n\
    [step.top]\ninputs = ['left', 'right']\nrun = ''\n\
    [step.left]\ninputs = ['bottom']\nenv = { V = '${{ v }}' }\nrun = ''\n\
    [step.right]\ninputs = ['bottom']\nrun = ''\n[step.bottom]\nrun = ''\n";

#[test]
fn only_what_the_targets_need_is_planned_and_dependencies_come_first() {
    let whole = plan(DIAMOND);
    assert_eq!(titles(&whole), ["bottom", "left", "right", "top"]);
    assert_eq!((whole.ancestors(3), whole.ancestors(2)), (vec![0, 1, 2], vec![0]));
    let request = Request { targets: vec!["right".into()], ..Request::default() };
    assert_eq!(titles(&try_plan(DIAMOND, &request, None).unwrap()), ["bottom", "right"]);
}

#[test]
fn entries_of_a_matrix_share_the_steps_that_do_not_use_its_params() {
    let matrix = vec![("v".into(), vec!["1".into(), "2".into()])];
    let plan = try_plan(DIAMOND, &Request { matrix, ..Request::default() }, None).unwrap();
    let expected = ["bottom", "left[v=1]", "right", "top[v=1]", "left[v=2]", "top[v=2]"];
    assert_eq!((titles(&plan), &*plan.targets), (expected.into(), &[3, 5][..]));
}

#[test]
fn two_trees_at_one_place_are_refused() {
    let text = "[step.a]\nplace = '/opt/x'\nrun = ''\n[step.b]\nplace = '/opt/x/y'\nrun = ''\n\
                [step.c]\ninputs = ['a', 'b']\nrun = ''\n";
    let refusal = try_plan(text, &Request::default(), None).err().unwrap();
    assert!(refusal.message.ends_with("at /opt/x and /opt/x/y, one inside the other"), "{refusal}");
}

#[test]
fn a_step_takes_its_host_facts_from_the_nodes_that_it_runs_on() {
    struct OnePool;
    impl Cluster for OnePool {
        fn pool_of(&self, step: Option<&str>, _: u32) -> Option<Pool> {
            (step != Some("here")).then(Pool::default)
        }
        fn survey(&self, _: &Pool, _: &ProbeRequest) -> Result<MachineFacts, Failure> {
            let mut facts = MachineFacts::default();
            (facts.arch, facts.cpu) = (machine::ARCH.into(), "a node's".into());
            Ok(facts)
        }
        fn is_local_probe(&self, _: &str) -> bool {
            false
        }
    }
    let step = |name| format!("[step.{name}]\nenv = {{ CPU = '${{{{ host.cpu }}}}' }}\nrun = ''\n");
    let text = step("here") + &step("there");
    let plan = try_plan(&text, &Request::default(), Some(&OnePool)).unwrap();
    let cpus = plan.nodes.iter().map(|node| node.step().unwrap().spec.env["CPU"].clone());
    assert_eq!(Vec::from_iter(cpus), [machine::cpu(), "a node's".into()]);
}
