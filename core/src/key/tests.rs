use mlb_store::PlacedTree;

use super::*;
use crate::plan::tests::plan;

const DEBIAN: HostFacts =
    HostFacts { arch: "x86_64", os: "debian 12", has_one_id: false, gpu: ("", "") };

/// The derivation of a step with these lines, whose inputs all have a tree made of the digits `tree`.
fn derive(lines: &str, tree: &str, host: &HostFacts) -> Derivation {
    let inputs = "[step.base]\nrun = ''\nplace = '/opt/env'\n[step.data]\nrun = ''\n";
    let plan = plan(&format!("{inputs}[step.a]\nextends = 'base'\nruntime = ['data']\n{lines}"));
    let tree = tree.repeat(32).parse().unwrap();
    let own = PlacedTree { tree, place: "/opt/env".into(), image_config: None };
    let output = Output { own, runtime: Default::default(), linked_tools: Vec::new() };
    of_script(plan.nodes[plan.targets[0]].step().unwrap(), &plan.nodes, |_| &output, &[], host)
}

/// If this key changes, every existing cache goes cold: do that only with `RULES`.
#[test]
fn the_key_of_a_step_is_pinned() {
    let lines = "workdir = 'data/sub'\nexclude = ['*.o']\nenv = { A = 'é' }\n\
                 host_paths = ['/usr']\nnetwork = true\nrun = 'make'";
    let facts = derive(lines, "ab", &DEBIAN);
    let pinned = "7a7b7fbe899fb529cd722162aaf3211c33bbf3a4d121a15279d6bdbb632aeff5";
    assert_eq!(facts.key().to_string(), pinned, "{facts:#?}");
    assert!(facts.iter().all(|(name, _)| Fact::parse(name).is_some()), "{facts:#?}");
}

#[test]
fn a_key_follows_what_shapes_the_output_and_nothing_else() {
    let plain = derive("run = 'make'", "ab", &DEBIAN);
    let changes = |other: Derivation| Vec::from_iter(other.differences(&plain)).join(", ");
    assert_eq!(changes(derive("run = 'make'", "cd", &DEBIAN)), "base, input data");
    assert_eq!(changes(derive("run = 'make'\nenv = { CC = 'cc' }", "ab", &DEBIAN)), "env CC");
    let ubuntu = HostFacts { os: "ubuntu 24.04", ..DEBIAN };
    assert_eq!(changes(derive("run = 'make'", "ab", &ubuntu)), "OS release");
    let unkeyed = "run = 'make'\ncpus = 3\nretries = 2\ntimeout = '1h'\nsecrets = ['TOKEN']";
    assert_eq!(changes(derive(unkeyed, "ab", &DEBIAN)), "");
}

#[test]
fn a_secret_changes_the_key_without_being_among_its_facts() {
    let with = |token| derive(&format!("run = ''\nenv.HF_TOKEN = '{token}'"), "ab", &DEBIAN);
    let (first, second) = (with("hf_Zq8rT2vLp5Wx"), with("hf_Kd93mB7cYe1Q"));
    assert_ne!(first.key(), second.key());
    assert!(!format!("{first:?}").contains("Zq8rT2vLp5Wx"));
}

#[test]
fn a_stored_name_is_split_into_kind_and_argument() {
    assert_eq!(Fact::parse("tool gcc: version"), Some((Fact::Tool, "gcc")));
    assert_eq!(Fact::parse("user ids"), Some((Fact::UserIds, "")));
    assert_eq!(Fact::parse("of a later version"), None);
}
