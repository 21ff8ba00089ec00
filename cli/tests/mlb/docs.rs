//! The examples in the docs and in the help.
//!
//! In a page that is played, a block that is fenced as `KIND file=NAME` is saved, and one with
//! `append=NAME` is added to that file. In a `console` block each `$ ` line is run, and must print
//! the lines below it, in which `…` stands for anything.

use std::path::Path;

use crate::fixtures::with_fixture;
use crate::machines::Machine;
use crate::oci::busybox;
use crate::support::{Run, World, has};

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// The first line of each fenced block, and its text.
fn blocks(page: &str) -> Vec<(String, String)> {
    let text = std::fs::read_to_string(Path::new(REPOSITORY).join(page)).unwrap();
    let fenced = text.split("\n```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    fenced.map(|(kind, text)| (kind.into(), format!("{text}\n"))).collect()
}

fn pages() -> impl Iterator<Item = String> {
    let names = Path::new(REPOSITORY)
        .join("docs")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    let pages =
        names.map(|name| format!("docs/{}", name.display())).filter(|name| name.ends_with(".md"));
    pages.chain(["README.md".into()])
}

fn fits(line: &str, pattern: &str) -> bool {
    let mut rest = line;
    pattern
        .trim()
        .split('…')
        .all(|part| rest.split_once(part).map(|(_, after)| rest = after).is_some())
}

fn play(world: &mut World, page: &str) {
    world.sh("mkdir ../bin; ln -s $MLB ../bin/mlb");
    world.set("PATH", format!("{}:{}", world.path("../bin").display(), world.env["PATH"]));
    let mut played = 0;
    for (kind, text) in blocks(page) {
        if let Some((_, name)) = kind.split_once(" file=") {
            world.write(name, &text);
        }
        if let Some((_, name)) = kind.split_once(" append=") {
            world.write(name, world.read(name) + &text);
        }
        for example in format!("\n{text}").split("\n$ ").skip(1).filter(|_| kind == "console") {
            let (command, expected) = example.split_once('\n').unwrap_or((example, ""));
            let run = Run::of(
                world
                    .command("bash")
                    .args(["-c", &format!("exec 2>&1; {command}")])
                    .spawn()
                    .unwrap(),
            );
            let run = run.exits(expected.contains("error:").into());
            let mut lines = run.stdout.lines();
            for pattern in expected.lines() {
                assert!(
                    lines.any(|line| fits(line, pattern)),
                    "{command}: no {pattern:?} in\n{}",
                    run.stdout
                );
            }
            played += 1;
        }
    }
    assert!(played > 0, "{page} has no example");
}

fn with_example(name: &str) -> World {
    let mut world = with_fixture(name);
    // The pages show what a person sees.
    world.env.retain(|name, _| !["CI", "GITHUB_ACTIONS"].contains(&name.as_str()));
    world
}

#[test]
fn the_tutorial_works() {
    let (mut world, page) = (with_example("serve"), blocks("docs/tutorial.md"));
    let block = |wanted: &str| &page.iter().find(|(kind, _)| kind == wanted).unwrap().1;
    assert_eq!(*block("toml"), world.read("mlb.toml"));
    assert!(block("toml").lines().count() <= 25);
    play(&mut world, "docs/tutorial.md");

    if Machine::Root.is_possible() && has(&["../sbin/runc", "umoci", "nsenter", "jq", "curl"]) {
        // A detached container keeps its caller's streams open, and must end even if the request fails.
        let script = (block("sh")
            .replace("/tmp/bundle", "../bundle")
            .replace("runc ", "/usr/sbin/runc --root ../runc "))
        .replace("bundle embeddings\n", "bundle embeddings &> ../served\nset +e\n")
        .replace("curl ", "curl --noproxy '*' ")
        .replace("embeddings", "mlb-test-$$");
        let answer: serde_json::Value = serde_json::from_str(&world.sh(&script)).unwrap();
        assert_eq!(answer["embedding"].as_array().unwrap().len(), 384);
    }
}

#[test]
fn moving_from_a_script_and_a_dockerfile_works() {
    let mut world = World::new("");
    if busybox(&world) && has(&["gcc"]) {
        world.sh("rm mlb.toml; mv ../base base");
        play(&mut world, "docs/moving.md");
    }
}

#[test]
fn the_readmes_recipe_builds_a_wheel() {
    let mut world = World::new("");
    world.take_callers_settings();
    let (_, recipe) = blocks("README.md").into_iter().find(|(kind, _)| kind == "toml").unwrap();
    world.write("mlb.toml", recipe);
    world.write("pyproject.toml", "[project]\nname = 'pkg'\nversion = '1'\n");
    world.write("pkg/__init__.py", "");
    world.realise("-o dist");
    world.sh("test -f dist/pkg-1-py3-none-any.whl");
}

#[test]
fn every_call_in_the_docs_and_the_help_is_valid() {
    let world = World::new("");
    let help = world.mlb("--help").stdout;
    let commands =
        help.split("Commands:\n").nth(1).unwrap().lines().take_while(|line| !line.is_empty());
    let commands =
        commands.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help");
    let mut texts: Vec<_> = commands
        .map(|name| world.mlb(&format!("{name} --help")).prints("Examples:").stdout)
        .collect();
    texts.push(help.clone());
    texts.extend(
        pages()
            .flat_map(|page| blocks(&page))
            .filter(|(kind, _)| kind == "sh")
            .map(|(_, text)| text),
    );
    let calls: Vec<_> = texts
        .iter()
        .flat_map(|text| text.lines())
        .filter_map(|line| line.trim().strip_prefix("mlb "))
        .collect();
    assert!(calls.len() > 40, "{calls:#?}");
    for call in calls {
        let words = call
            .split_whitespace()
            .take_while(|word| !["#", "--", ">", "|", "&", "&&", "\\"].contains(word));
        // A word that it does not know is refused before the help is reached.
        world.mlb(&format!("{} --help", words.collect::<Vec<_>>().join(" "))).exits(0);
    }
}

#[test]
fn every_link_in_the_docs_leads_somewhere() {
    for page in pages() {
        let path = Path::new(REPOSITORY).join(&page);
        let text = std::fs::read_to_string(&path).unwrap();
        for link in text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next())
            .filter(|link| !link.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let slug = |title: &str| {
                let kept = title
                    .trim_start_matches(['#', ' '])
                    .replace(|c: char| !c.is_alphanumeric() && !" -".contains(c), "");
                kept.to_lowercase().replace(' ', "-")
            };
            let has_anchor = |text: String| {
                text.lines().any(|line| line.starts_with('#') && slug(line) == anchor)
            };
            let is_there = target.exists()
                && (anchor.is_empty() || std::fs::read_to_string(&target).is_ok_and(has_anchor));
            assert!(is_there, "{page} links to {link}");
        }
    }
}

#[test]
fn completions_and_man_pages_work_in_their_tools() {
    let world = World::new("");
    let completed = world.sh(
        r#"source <($MLB completions bash); set +u; COMP_WORDS=(mlb shell --fa); COMP_CWORD=2; _mlb mlb --fa shell; echo "${COMPREPLY[@]}""#,
    );
    assert_eq!(completed, "--failed\n");
    world.mlb("man pages").exits(0);
    if has(&["groff"]) {
        let page = world.sh("groff -man -Tascii -P-cbou pages/mlb-cache-gc.1");
        assert!(page.contains("--max-age"), "{page}");
    }
}
