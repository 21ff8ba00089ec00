//! Local files, images, wheels and channels that change behind their pins.

use crate::oci::image;
use crate::packages::{channel, wheel};
use crate::servers::Web;
use crate::support::{Run, World, eventually, has};

/// Checks each kind of call after a local change, and gives the run that has pinned it.
#[track_caller]
fn repin(world: &World, call: &str) -> Run {
    let lock = world.read("mlb.lock");
    world.mlb(&format!("realise {call} --locked")).exits(2).says("run `mlb lock`");
    let dry = world.realise(&format!("{call} --dry-run"));
    assert_eq!(dry.steps().last().unwrap()["status"], "missing");
    assert_eq!(world.read("mlb.lock"), lock);
    let run = world.realise(call);
    assert_ne!(world.read("mlb.lock"), lock);
    holds(world, call);
    run
}

#[track_caller]
fn holds(world: &World, call: &str) {
    let lock = world.read("mlb.lock");
    world.realise(&format!("{call} --locked")).never_says("fetching");
    world.realise(call).never_says("fetching");
    assert_eq!(world.read("mlb.lock"), lock);
}

fn source(world: &World, keys: &str) {
    let keys = keys.replace("ROOT", world.path("../").to_str().unwrap().trim_end_matches('/'));
    world.write("mlb.toml", format!("default = ['s']\n[source.s]\n{keys}\n"));
}

#[test]
fn a_file_is_taken_anew_whichever_mirror_it_is() {
    let web = Web::new(|_| crate::servers::reply(404, "", b""));
    for before in ["", "'file:///absent/f',", &format!("'{}/f',", web.url)] {
        let world = World::new("");
        source(&world, &format!("url = [{before} 'file://ROOT/f']"));
        world.write("../f", "old");
        world.realise("");
        world.sh("touch ../f");
        holds(&world, "");
        world.sh("touch -r ../f ../time; printf new > ../f; touch -r ../time ../f");
        assert_eq!(repin(&world, "").file("s", "f"), "new");

        world.write("../f", "third");
        world.mlb("lock --locked").exits(2);
        world.mlb("lock").exits(0);
        world.sh("rm ../f");
        assert_eq!(world.realise("--locked").file("s", "f"), "third");
    }
}

#[test]
fn a_mirror_that_differs_from_the_server_is_asked_about_once() {
    let world = World::new("");
    world.write("../www/f", "served");
    world.write("../f", "other");
    let web = Web::of_folder(world.path("../www"));
    source(&world, &format!("url = ['{}/f', 'file://ROOT/f']", web.url));
    assert_eq!(world.realise("").file("s", "f"), "served");
    holds(&world, "");
}

#[test]
fn a_file_that_no_longer_has_its_written_digest_is_an_error() {
    let world = World::new("");
    world.write("../f", "old");
    let digest = world.sh("sha256sum ../f")[..64].to_owned();
    source(&world, &format!("url = 'file://ROOT/f'\nsha256 = '{digest}'"));
    world.realise("");
    world.write("../f", "new");
    world.mlb("realise").exits(1).says(&digest).says("correct the digest");
}

#[test]
fn an_unchanged_file_is_not_read_again() {
    let mut world = World::new("");
    if !has(&["strace", "zip", "python3"]) || !world.lend("uv") {
        return;
    }
    wheel(&world, "../w", "own", "1.0", "");
    let file = "w/own-1.0-py3-none-any.whl";
    for keys in [
        format!("url = 'file://ROOT/{file}'"),
        format!("pypi = ['--no-index', '../{file}']"),
        "pypi = ['--no-index', '-f ../w', 'own']".into(),
    ] {
        source(&world, &keys);
        world.realise("");
        // A file is not remembered in the tick of the clock in which it was written.
        eventually(|| {
            world.sh("strace -f -e trace=open,openat -o ../trace $MLB lock --locked");
            let trace = world.read("../trace");
            (trace.contains("mlb.lock") && !trace.contains(file)).then_some(())
        });
    }
}

#[test]
fn a_layout_or_an_archive_is_taken_anew_wherever_it_is_named() {
    if !has(&["umoci", "skopeo"]) {
        return;
    }
    let build = |world: &World, text: &str| {
        image(world, "base", &[&format!("f version 644 0:0 {text}")]);
        world.sh("rm -f ../base.tar; skopeo copy -q oci:../base:1 docker-archive:../base.tar");
    };
    for address in ["oci:../base", "docker-archive:../base.tar"] {
        for (file, text, call) in [
            ("mlb.toml", format!("[source.image]\nimage = '{address}'"), "image".into()),
            ("Dockerfile", format!("FROM {address}"), "-f Dockerfile".into()),
            ("Dockerfile", "FROM other".into(), format!("-f Dockerfile --base other={address}")),
            (
                "Dockerfile",
                format!("FROM scratch\nCOPY --from={address} /version /"),
                "-f Dockerfile".into(),
            ),
        ] {
            let world = World::new("");
            world.write(file, text);
            build(&world, "old");
            world.realise(&call);
            holds(&world, &call);
            build(&world, "new");
            assert_eq!(repin(&world, &call).file("image", "version"), "new");
            world.sh("rm -r ../base ../base.tar");
            holds(&world, &call);
        }
    }
}

/// `variable` names an empty index: in pip's settings, or in uv's.
fn with_solver(variable: &str) -> Option<(World, Web)> {
    let mut world = World::new("");
    if !has(&["zip", "pip3"]) || !world.lend("uv") {
        return None;
    }
    world.sh("mkdir ../index");
    let web = Web::of_folder(world.path("../index"));
    world.set(variable, &web.url);
    Some((world, web))
}

const OWN: &str = "own-1.0-py3-none-any.whl";

/// Builds `../w/OWN` again under the same name.
fn rebuild(world: &World, text: &str) {
    wheel(world, "../w", "own", "1.0", &format!("{text}; python_version < '3'"));
}

#[track_caller]
fn assert_has_the_built_wheel(world: &World, run: &Run) {
    world.sh(&format!("cmp ../w/{OWN} {}", run.path("s").join(OWN).display()));
}

#[test]
fn a_rebuilt_wheel_is_taken_however_it_is_named() {
    for variable in ["PIP_INDEX_URL", "UV_DEFAULT_INDEX"] {
        let Some((mut world, _web)) = with_solver(variable) else { continue };
        let folder = world.path("../w");
        world.set("WHEELS", folder);
        world.write("../simple/own/index.html", format!("<a href='../../w/{OWN}'>{OWN}</a>"));
        let pylock = format!("[[packages]]\nname = 'own'\nwheels = [{{ path = '../w/{OWN}' }}]");
        world.write("pylock.toml", format!("lock-version = '1.0'\n{pylock}"));
        for list in [
            format!("['../w/{OWN}']"),
            format!("['file://ROOT/w/{OWN}']"),
            format!("['own @ file://${{WHEELS}}/{OWN}']"),
            "['--find-links ../w', 'own']".into(),
            "['-f file://ROOT/simple/own/index.html', 'own']".into(),
            "['own']\nindex = 'file://ROOT/simple'".into(),
            "'pylock.toml'".into(),
        ] {
            println!("{variable} {list}");
            source(&world, &format!("python = '3.12'\npypi = {list}"));
            rebuild(&world, "old");
            world.realise("");
            rebuild(&world, "new");
            assert_has_the_built_wheel(&world, &repin(&world, ""));
        }
    }
}

#[test]
fn a_pin_stands_where_its_wheels_are_absent() {
    let Some((mut world, _web)) = with_solver("PIP_INDEX_URL") else { return };
    for list in [format!("['../w/{OWN}']"), "['-f ../w', 'own']".into()] {
        source(&world, &format!("pypi = {list}"));
        rebuild(&world, "old");
        world.use_store("store").realise("--push --remote ../remote");
        world.sh("rm -r ../w");
        holds(world.use_store("second"), "--remote ../remote");
    }
    source(&world, "pypi = ['../w/other-1.0-py3-none-any.whl']");
    world.mlb("realise").exits(1).says("cannot read the wheel");
}

#[test]
fn versions_come_and_go_in_a_folder_and_the_other_packages_stay() {
    for variable in ["PIP_INDEX_URL", "UV_DEFAULT_INDEX"] {
        let Some((world, _web)) = with_solver(variable) else { continue };
        let names = |run: Run| run.names("s").replace("-py3-none-any.whl", "");
        wheel(&world, "../index/lib", "lib", "1.0", "");
        wheel(&world, "../w", "own", "1.0", "lib");
        source(&world, "python = '3.12'\npypi = ['-f ../w', 'own']");
        world.realise("");
        wheel(&world, "../index/lib", "lib", "2.0", "");
        wheel(&world, "../w", "unrelated", "1.0", "");
        world.write("../w/own-3.0-cp312-cp312-win_amd64.whl", "");
        holds(&world, "");

        wheel(&world, "../w", "own", "2.0", "lib");
        assert_eq!(names(repin(&world, "")), "lib-1.0 own-2.0");
        world.sh("rm ../w/own-2.0*");
        assert_eq!(names(repin(&world, "")), "lib-1.0 own-1.0");

        // An edit of the list must not bring the old wheel back from the store.
        wheel(&world, "../w", "own", "1.0", "lib>=1");
        world.edit("mlb.toml", "'own'", "'own', 'unrelated'");
        assert_has_the_built_wheel(&world, &world.realise(""));
    }
}

#[test]
fn a_lock_without_a_record_of_its_folder_is_checked_against_the_solver() {
    let Some((world, _web)) = with_solver("PIP_INDEX_URL") else { return };
    wheel(&world, "../w", "own", "0.9", "");
    rebuild(&world, "old");
    source(&world, "pypi = ['-f ../w', 'own']");
    world.realise("");
    world.sh("grep ^local mlb.lock; sed -i /^local/d mlb.lock");
    let lock = world.read("mlb.lock");
    assert_eq!(world.realise("--locked").names("s"), OWN);
    world.realise("--locked").never_says("fetching");
    assert_eq!(world.read("mlb.lock"), lock);
    wheel(&world, "../w", "own", "2.0", "");
    assert_eq!(repin(&world, "").names("s"), "own-2.0-py3-none-any.whl");
}

#[test]
fn a_list_inside_another_source_is_looked_through() {
    let Some((world, web)) = with_solver("PIP_INDEX_URL") else { return };
    let of_url = format!("url = '{}/needs.txt'", web.url);
    world.write("../index/needs.txt", format!("-f {}\nown\n", world.path("../w").display()));
    world.write("../w/needs.txt", "-f .\nown\n");
    for container in [&of_url, "path = '../w'"] {
        source(&world, &format!("pypi = 'code/needs.txt'\n[source.code]\n{container}"));
        rebuild(&world, "old");
        world.realise("");
        rebuild(&world, "new");
        assert_has_the_built_wheel(&world, &repin(&world, ""));
    }
}

#[test]
fn a_local_channel_and_an_explicit_file_are_looked_at() {
    for tool in ["micromamba", "conda"] {
        let mut world = World::new("");
        if !has(&["bzip2"]) || !world.lend(tool) {
            continue;
        }
        let path = format!("{}:/usr/bin:/bin", world.path("../lent").display());
        let _web = crate::packages::serve_channels(world.set("PATH", path));
        let file = "../channels/ours/noarch/app-1-0.tar.bz2";
        let is_taken = |run: Run| {
            world.sh(&format!("cmp {file} {}", run.path("s").join("app-1-0.tar.bz2").display()))
        };
        channel(&world, &["app-1", "zlib-1"]);
        source(&world, "conda = ['app']\nchannels = ['file://ROOT/channels/ours']");
        world.realise("");
        channel(&world, &["app-1", "zlib-1", "zlib-2"]);
        holds(&world, "");
        channel(&world, &["app-1", "app-2", "zlib-1"]);
        assert_eq!(repin(&world, "").names("s"), "app-2-0.tar.bz2 explicit.txt");
        world.sh(&format!("rm {file}"));
        channel(&world, &["app-1:zlib", "zlib-1"]);
        is_taken(repin(&world, ""));

        // The channel's index still has the digest of the old file.
        world.sh(&format!("echo >> {file}"));
        world.mlb("realise").exits(1).says("has the sha256");

        world.write("explicit.txt", format!("@EXPLICIT\nfile://{}\n", world.path(file).display()));
        source(&world, "conda = 'explicit.txt'");
        world.realise("");
        world.sh(&format!("echo >> {file}"));
        is_taken(repin(&world, ""));
    }
}
