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

const ENVIRONMENT: &str = "[source.python]\nconda = ['python=3.12']\n[source.deps]\npypi = ['six']\n\
    [step.env]\ninstall = ['deps', 'python']\n";

#[test]
fn python_packages_wait_for_the_list_with_their_python_and_not_for_its_environment() {
    let more = "[source.more]\npypi = ['idna']\n[step.app]\nextends = 'env'\ninstall = ['more']\n";
    let plan = plan(&format!("{ENVIRONMENT}{more}"));
    assert_eq!(titles(&plan), ["python", "deps", "env", "more", "app"]);
    assert_eq!((plan.ancestors(1), plan.ancestors(3)), (vec![0], vec![0]));
}

#[test]
fn locking_passes_over_every_step_that_no_pin_depends_on() {
    let on_venv = "[step.venv]\nrun = ''\n[step.app]\nextends = 'venv'\ninstall = ['deps']\n";
    let request = Request { all_sources: true, ..Request::default() };
    let plan = try_plan(&format!("{ENVIRONMENT}{on_venv}"), &request, None).unwrap();
    let names = |ids: &[usize]| Vec::from_iter(ids.iter().map(|id| titles(&plan)[*id]));
    assert_eq!(names(&plan.targets), ["python", "deps", "deps"]);
    assert_eq!(names(&Vec::from_iter(plan.passed_over.iter().copied())), ["env", "app"]);
}

#[test]
fn a_packages_table_lies_over_its_steps_settings() {
    let tables =
        "env = { A = '1', B = '1' }\n[step.env.package.Flash-Attn]\nenv.B = '2'\ncpus = 8\n";
    let plan = plan(&format!("{ENVIRONMENT}{tables}"));
    let step = plan.nodes[plan.targets[0]].step().unwrap();
    let own = &step.installation().unwrap().packages["flash_attn"].step.spec;
    assert_eq!((&*own.env["A"], &*own.env["B"]), ("1", "2"));
    assert_eq!(step.spec.cpus, own.cpus);
}
