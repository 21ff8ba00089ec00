//! `mlb graph`, and the page of `--report`.

use crate::support::{Run, World, has};

const RECIPE: &str = r#"[params]
kind = "plain"
[source.code]
path = "code"
[step.base]
inputs = ["code"]
run = 'true'
[step.slow]
inputs = ["base"]
env = { KIND = "${{ kind }}" }
network = true
pass_env = ["GATE"]
run = 'eval "${GATE-}"'
[step.quick]
inputs = ["base"]
run = 'true'
[step.all]
inputs = ["slow", "quick"]
run = 'echo "</pre><script>alert(1)</script>"; false'
"#;
const ODD: &str = r#"kind=<i>"]\&é"#;

fn project() -> World {
    let world = World::new(RECIPE);
    world.write("code/f", "");
    world
}

#[test]
fn the_graph_shows_what_is_cached_and_where() {
    let mut world = project();
    world.set("MLB_REMOTES", world.path("../remote")).realise("quick --push");
    world.use_store("fresh").realise("base");
    let expected = "all (to build)
├── slow (to build)
│   └── base (cached)
│       └── code (source)
└── quick (cached on a remote)
    └── base (cached; see above)
";
    assert_eq!(world.mlb("graph").exits(0).stdout, expected);
    assert_eq!(world.mlb("graph --json").step("all")["needs"].to_string(), r#"["slow","quick"]"#);
    world
        .mlb(&format!("graph --format mermaid --matrix {ODD}"))
        .prints("n2[\"slow#91;kind=#60;i#62;#34;#93;#92;#38;é#93;<br>to build\"]:::missing\n")
        .prints("  n1 --> n2\n");
    if has(&["dot"]) {
        world.write("graph.dot", world.mlb(&format!("graph --format dot --matrix {ODD}")).stdout);
        let drawn = world.sh("dot -Tsvg graph.dot");
        assert!(
            drawn.contains(r"slow[kind=&lt;i&gt;&quot;]\&amp;é]")
                && drawn.matches("class=\"edge\"").count() == 5,
            "{drawn}"
        );
    }
}

#[test]
fn the_report_of_a_failed_run_has_its_reasons_tiers_and_critical_path() {
    let mut world = project();
    world.realise("base");
    world.write("code/f", "edited");
    let gate = crate::support::Gate::new(&mut world);
    let mut run = world
        .start(&format!("realise -j 2 --report run.html --remote ../remote --push --matrix {ODD}"));
    crate::support::await_line(&mut run, "built quick");
    gate.next().answer("");
    Run::of(run).exits(1);
    let page = world.read("run.html");
    for part in [
        "code → base → slow[kind=",
        "input code changed\n  changed  f",
        "<td>L2<td>",
        "| &lt;/pre&gt;&lt;script&gt;",
        "<svg",
    ] {
        assert!(page.contains(part), "no {part:?} in {page}");
    }
    assert!(
        !["<script", "<i>", "src=", "http:", "https:"].iter().any(|part| page.contains(part)),
        "{page}"
    );
    world
        .mlb("realise base --report code/run.html")
        .exits(0)
        .says("would change the source `code`");
    world.mlb("realise --report no/such/folder.html").exits(2).never_says("building");
}
