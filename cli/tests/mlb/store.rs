use crate::support::{Run, World, as_each_user};

const CHAIN: &str = "[step.a]\nrun = 'echo aaa > $out/f'\n[step.b]\ninputs = ['a']\nrun = 'cat /mlb/a/f > $out/g'\n";

#[test]
fn an_edit_through_a_printed_path_is_noticed_before_use() {
    let edits = [
        ("echo more >> f", "built"),
        ("touch -r f ../../../stamp; sleep 0.02; echo bbb > f; touch -r ../../../stamp f", "built"),
        ("chmod +x f", "built"),
        // These leave the original bytes in the store.
        ("sed -i s/a/b/ f", "local"),
        ("rm f", "local"),
        ("mkdir __pycache__", "local"),
        ("rm -r $PWD", "local"),
    ];
    for (edit, status) in edits {
        as_each_user(CHAIN, |world| {
            world.sh(&format!("cd $($MLB realise a); {edit}"));
            let run = world.realise("b").has(&format!("a={status} b=built"));
            assert_eq!([run.file("b", "g"), run.names("a")], ["aaa", "f"], "{edit}");
            world.mlb("cache verify").exits(0);
        });
    }
}

#[test]
fn an_edited_output_is_never_pushed() {
    let mut world = World::new(CHAIN);
    world.sh("echo more >> $($MLB realise a)/f");
    world.mlb("cache push a --remote ../remote").exits(1).says("edited");
    assert_eq!(
        world.use_store("second").realise("a --remote ../remote").has("a=built").file("a", "f"),
        "aaa"
    );
}

#[test]
fn an_edited_snapshot_is_taken_again() {
    let world =
        World::new("[source.code]\npath = 'src'\n[step.a]\nworkdir = 'code'\nrun = 'cp f $out'\n");
    world.write("src/f", "aaa");
    world.sh("echo more >> $($MLB realise code)/f");
    assert_eq!(world.realise("").file("a", "f"), "aaa");
}

#[test]
fn verify_finds_damage_and_repair_clears_it() {
    let world = World::new(CHAIN);
    let run = world.realise("a b");
    world.sh(&format!(
        "echo more >> {}/f; echo > ../store/results/{}",
        run.path("a").display(),
        run.step("b")["key"].as_str().unwrap()
    ));
    let found = world.mlb("cache verify").exits(1).says("--repair").stdout;
    assert!(found.contains("/f was changed") && found.contains("is damaged"), "{found}");
    world.mlb("cache verify --repair").exits(0);
    world.mlb("cache verify").exits(0);
    world.realise("").has("a=built b=built");
}

#[test]
fn the_index_is_rebuilt_from_the_files() {
    let world = World::new(CHAIN);
    world.realise("");
    let counts = || {
        let tier = &world.mlb("cache stats --json").exits(0).json()["tiers"][0];
        (
            tier["results"].clone(),
            tier["trees"].clone(),
            tier["bytes"].clone(),
            tier["steps"][1]["name"].clone(),
        )
    };
    // The two outputs hold one file between them.
    let expected = (2.into(), 2.into(), 4.into(), "b".into());
    assert_eq!(counts(), expected);
    for harm in [
        "rm -r index",
        "head -c 5000 /dev/urandom | tee index/db > index/conf",
        "truncate -s 100 index/db",
    ] {
        world.sh(&format!("cd ../store; {harm}"));
        assert_eq!(counts(), expected, "{harm}");
    }
}

#[test]
fn many_processes_share_a_new_store() {
    let steps: String = (1..6).map(|n| format!("[step.s{n}]\nextends = 's{}'\n", n - 1)).collect();
    let world = World::new(&format!("[defaults]\nrun = 'date +%N >> $out/f'\n[step.s0]\n{steps}"));
    let children: Vec<_> = (0..8)
        .flat_map(|_| [world.start("realise --json"), world.start("cache stats --json")])
        .collect();
    let runs: Vec<_> = children.into_iter().map(|child| Run::of(child).exits(0)).collect();
    assert_eq!(
        runs.iter().flat_map(Run::steps).filter(|step| step["status"] == "built").count(),
        6
    );
    assert!(runs.iter().step_by(2).all(|run| run.path("s5") == runs[0].path("s5")));
    world.mlb("cache verify").exits(0);
}
