use crate::servers::Web;
use crate::support::{Run, World};

const COPY: &str = "[step.copy]\ninputs = ['nightly']\nrun = 'cp /mlb/nightly/* $out/f'\n";

fn nightly(keys: &str) -> (World, Web) {
    let world = World::new("");
    world.write("../www/nightly", "monday");
    let web = Web::of_folder(world.path("../www"));
    world.write(
        "mlb.toml",
        format!("{COPY}[source.nightly]\nurl = '{}/nightly'\n{keys}\n", web.url),
    );
    (world, web)
}

#[test]
fn a_pin_outlives_its_upstream_until_it_is_updated() {
    let (mut world, web) = nightly("");
    assert_eq!(world.realise("--push --remote ../remote").source("nightly")["status"], "built");
    let lock = world.read("mlb.lock");
    world.write("../www/nightly", "tuesday");
    web.take_requests();

    world.realise("").has("copy=local");
    let warm = world.use_store("second").realise("--locked --remote ../remote").has("copy=remote");
    assert_eq!(warm.source("nightly")["status"], "skipped");
    let rebuilt = world.realise("--rebuild --remote ../remote");
    assert_eq!(
        (rebuilt.file("copy", "f"), rebuilt.source("nightly")["status"].clone()),
        ("monday".into(), "remote".into())
    );
    assert!(web.take_requests().is_empty());

    let digest = |text| world.sh(&format!("printf {text} | sha256sum"))[..64].to_owned();
    let (old, new) = (digest("monday"), digest("tuesday"));
    world
        .use_store("third")
        .mlb("realise")
        .exits(1)
        .says(&old)
        .says(&new)
        .says("mlb lock --update nightly");
    assert_eq!(world.read("mlb.lock"), lock);
    assert_eq!(world.realise("--update nightly").file("copy", "f"), "tuesday");
    assert!(world.read("mlb.lock").contains(&new) && !world.read("mlb.lock").contains(&old));
}

#[test]
fn locked_offline_and_dry_runs_fetch_and_write_nothing() {
    let (mut world, web) = nightly("");
    world.mlb("realise --locked").exits(2).says("mlb.toml:4").says("run `mlb lock`");
    world.mlb("realise --offline").exits(1).says("without --offline");
    world.realise("--dry-run").has("copy=missing");
    assert!(web.take_requests().is_empty() && !world.path("mlb.lock").exists());

    world.mlb("lock").exits(0);
    world.realise("--locked --offline").has("copy=built");
    world.use_store("second").mlb("realise --offline").exits(1);
    world.realise("--locked").has("copy=built");
    world.write("mlb.toml", "[step.a]\nnetwork = true\nrun = 'true'\n");
    world.mlb("realise --offline").exits(1).says("needs the network");
}

#[test]
fn an_unlocked_source_is_resolved_on_every_run() {
    let (world, _web) = nightly("lock = false");
    world.realise("--locked").has("copy=built");
    world.realise("").has("copy=local");
    world.write("../www/nightly", "tuesday");
    assert_eq!(world.realise("").file("copy", "f"), "tuesday");
    world.mlb("lock").exits(0);
    assert!(!world.path("mlb.lock").exists());
}

fn versions() -> (World, Web) {
    let web = Web::new(|request| {
        crate::servers::reply(
            if request.path.contains("bad") { 404 } else { 200 },
            "",
            request.path.as_bytes(),
        )
    });
    let params = "[params]\npy = { choices = ['3.10', '3.11'] }\ncuda = { default = '12', choices = ['11', '12'] }\n\
                  tag = \"cp${{ py | replace('.', '') }}\"\nfree = '1'\n";
    let sources = "[source.wheel]\nurl = 'URL/${{ tag }}-${{ cuda }}'\n[source.data]\nurl = 'URL/data-${{ free }}'\n";
    (World::new(&format!("{params}{}", sources.replace("URL", &web.url))), web)
}

fn pinned_files(world: &World) -> String {
    world.sh("sed -n 's/^spec.filename = //p' mlb.lock | xargs").trim().into()
}

#[test]
fn lock_covers_every_choice_and_drops_only_what_is_stale() {
    let (world, web) = versions();
    world.mlb("lock").exits(0);
    assert_eq!(pinned_files(&world), "data-1 cp310-11 cp310-12 cp311-11 cp311-12");
    world.realise("wheel --locked --matrix py=3.10,3.11 --matrix cuda=11,12");
    world.realise("data -p free=2");
    web.take_requests();

    world.edit("mlb.toml", "['11', '12']", "['12']");
    world.edit("mlb.toml", "source.wheel", "source.renamed");
    world.mlb("lock").exits(0);
    assert_eq!(pinned_files(&world), "data-1 data-2 cp310-12 cp311-12");
    assert!(web.take_requests().is_empty());

    let lock = world.read("mlb.lock");
    world.edit("mlb.toml", "['12']", "['12', '13', 'bad']");
    world.mlb("lock").exits(1).says("renamed[cuda=bad");
    assert_eq!(world.read("mlb.lock"), lock);
}

#[test]
fn parallel_runs_keep_each_others_pins_and_fetch_once() {
    let (world, web) = versions();
    let runs: Vec<_> =
        (0..12).map(|n| world.start(&format!("realise data -p free={}", n % 6))).collect();
    runs.into_iter().for_each(|child| drop(Run::of(child).exits(0)));
    assert_eq!(pinned_files(&world), "data-0 data-1 data-2 data-3 data-4 data-5");
    assert_eq!(web.take_requests().len(), 6);
}

#[test]
fn updating_a_network_step_reruns_it_everywhere() {
    let mut world = World::new(
        "[step.a]\nnetwork = true\nrun = 'date +%N > $out/f'\n[step.plain]\nrun = 'true'\n",
    );
    world.realise("a --push --remote ../remote");
    world.mlb("lock --update a").exits(0);
    world.use_store("second").realise("a --locked --remote ../remote").has("a=built");
    world.realise("a").has("a=local");
    world.realise("a --update a").has("a=built").says("salt changed");
    world.realise("a").has("a=local");
    world.mlb("lock --update plain").exits(2).says("--rebuild");
}

#[test]
fn a_lock_from_windows_is_read_and_a_broken_one_is_left_alone() {
    let (world, _web) = nightly("");
    world.realise("");
    let lock = world.read("mlb.lock");
    world.write("mlb.lock", format!("\u{feff}{}", lock.replace('\n', "\r\n")));
    world.realise("--locked").has("copy=local");
    for (broken, words) in [
        (lock.replace("[[source]]", "<<<<<<< HEAD\n[[source]]"), "conflict markers"),
        (lock.replace("[[source]]", "stray words\n[[source]]"), "line 4"),
        (lock.replace("version = 1", "version = 2\nnew = 1"), "upgrade"),
        (lock.replace("sha256 =", "commit ="), "not valid"),
    ] {
        world.write("mlb.lock", &broken);
        world.mlb("realise").exits(2).says(words);
        assert_eq!(world.read("mlb.lock"), broken);
    }
}

#[test]
fn lock_locked_fails_whenever_lock_would_change_the_file() {
    if !crate::support::has(&["umoci"]) {
        return;
    }
    let (world, web) = versions();
    crate::oci::image(&world, "base", &["f a 644 0:0"]);
    let more = format!(
        "[source.extra]\nurl = '{}/extra'\n[step.net]\nnetwork = true\nrun = 'true'\n\
         [step.image]\ndockerfile = 'Dockerfile'\n[step.other]\ndockerfile = 'Other'\n",
        web.url
    );
    world.write("mlb.toml", world.read("mlb.toml") + &more);
    world.write("Dockerfile", "FROM oci:../base\nCOPY --from=oci:../base:1 /a /b\n");
    world.write("Other", "FROM oci:../base\n");
    world.mlb("lock --update net").exits(0);
    let extra = format!("[source.extra]\nurl = '{}/extra'\n", web.url);
    for (file, from, to, name) in [
        ("mlb.toml", &*extra, "", "`extra`"),
        ("mlb.toml", "['11', '12']", "['12']", "`wheel`"),
        ("mlb.toml", "[step.net]\nnetwork = true\nrun = 'true'\n", "", "`net`"),
        ("mlb.toml", "source.data", "source.renamed", "`data`, `renamed`"),
        ("mlb.toml", "dockerfile = 'Other'", "run = 'true'", "`other`"),
        ("Dockerfile", "COPY", "# COPY", "`image`"),
        ("Dockerfile", "FROM oci:../base", "FROM scratch", "`image`"),
    ] {
        world.mlb("lock --locked").exits(0);
        world.edit(file, from, to);
        let lock = world.read("mlb.lock");
        world.mlb("lock --locked").exits(2).says("mlb.lock is stale").says(name);
        assert_eq!(world.read("mlb.lock"), lock);
        world.mlb("lock").exits(0);
        assert_ne!(world.read("mlb.lock"), lock);
    }

    // A build adds the pins of a changed spec, and leaves the old ones.
    world.edit("mlb.toml", "-${{ cuda }}", "+${{ cuda }}");
    world.realise("wheel --matrix py=3.10,3.11");
    world.mlb("lock --locked").exits(2).says("`wheel`");
}

#[test]
fn the_conflicts_of_a_merge_are_mended_by_mlb_lock() {
    if !crate::support::has(&["git"]) {
        return;
    }
    for style in ["--diff3", "--no-diff3"] {
        let (world, web) = nightly("");
        let with = |names: &[&str]| {
            let source = |name| format!("[source.{name}]\nurl = '{}/{name}'\n", web.url);
            world.write("mlb.toml", String::from_iter(names.iter().map(source)));
        };
        world.mlb("lock").exits(0);
        world.sh("cp mlb.lock ../base");
        // Each side adds a source, and updates the one that they share.
        for side in ["ours", "theirs"] {
            world.sh(&format!(
                "cp ../base mlb.lock; echo {side} | tee ../www/{side} > ../www/nightly"
            ));
            with(&["nightly", side]);
            world.sh(&format!("$MLB lock --update; cp mlb.lock ../{side}"));
        }
        with(&["nightly", "ours", "theirs"]);
        world
            .sh(&format!("git merge-file -p {style} ../ours ../base ../theirs > mlb.lock || true"));
        world.sh("for name in nightly ours theirs; do echo later > ../www/$name; done");
        let conflicted = world.read("mlb.lock");
        for call in ["realise nightly", "lock --locked"] {
            world.mlb(call).exits(2).says("conflict markers").says("run `mlb lock`");
        }
        world.mlb("doctor").exits(1).prints("conflict markers");
        assert_eq!(world.read("mlb.lock"), conflicted);

        world.mlb("lock").exits(0).says("the pin of `nightly`").never_says("the pin of `ours`");
        let built = world.realise("nightly ours theirs --locked");
        let text = |name| {
            let folder = built.source(name)["path"].as_str().unwrap().to_owned();
            std::fs::read_to_string(format!("{folder}/{name}")).unwrap()
        };
        assert_eq!(["nightly", "ours", "theirs"].map(text), ["later\n", "ours\n", "theirs\n"]);
        assert_eq!(world.read("mlb.lock").matches("[[source]]").count(), 3);
    }
}
