//! `pypi` and `conda` sources, with the real uv, micromamba and conda on indexes made here.

use crate::indexes;
use crate::servers::{Web, free_port};
use crate::support::{World, has};

/// Writes a pure wheel, whose one module has a `VERSION`.
pub(crate) fn wheel(world: &World, folder: &str, name: &str, version: &str, requires: &str) {
    let requires: String =
        requires.lines().map(|line| format!("Requires-Dist: {line}\n")).collect();
    let info = format!("../unpacked/{name}-{version}.dist-info");
    world.write(&format!("../unpacked/{name}.py"), format!("VERSION = '{version}'\n"));
    world.write(
        &format!("{info}/METADATA"),
        format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"),
    );
    world.write(
        &format!("{info}/WHEEL"),
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    );
    world.write(&format!("{info}/RECORD"), "");
    world.sh(&format!("mkdir -p {folder}; (cd ../unpacked; zip -qrD - .) > {folder}/{name}-{version}-py3-none-any.whl; rm -r ../unpacked"));
}

fn publish(world: &World, name: &str, version: &str, requires: &str) {
    wheel(world, &format!("../index/{name}"), name, version, requires);
}

/// `variable` names the index: in pip's settings, or in uv's.
fn with_index(variable: &str) -> Option<(World, Web)> {
    let mut world = World::new("");
    if !has(&["zip", "pip3"]) || !world.lend("uv") {
        return None;
    }
    publish(&world, "app", "1.0", "lib\nbackport; python_version < '3.10'");
    for name in ["lib", "backport", "tool"] {
        publish(&world, name, "1.0", "");
    }
    let web = Web::of_folder(world.path("../index"));
    world.set(variable, &web.url);
    Some((world, web))
}

fn pypi(world: &World, list: &str, keys: &str) {
    world.write("mlb.toml", format!("default = ['s']\n[source.s]\npypi = {list}\n{keys}\n"));
}

fn wheels(world: &World, arguments: &str) -> String {
    world.realise(arguments).names("s").replace("-py3-none-any.whl", "")
}

#[test]
fn wheels_are_resolved_for_the_named_python_and_fetched_from_any_mirror() {
    for variable in ["PIP_INDEX_URL", "UV_DEFAULT_INDEX"] {
        let Some((mut world, web)) = with_index(variable) else { continue };
        pypi(&world, "['app']", "python = '3.12'");
        assert_eq!(wheels(&world, ""), "app-1.0 lib-1.0", "{variable}");
        pypi(&world, "['app']", "python = '3.12'\ndeps = false");
        assert_eq!(wheels(&world, ""), "app-1.0", "{variable}");
        pypi(&world, "['app']", "python = '3.9'");
        assert_eq!(wheels(&world, ""), "app-1.0 backport-1.0 lib-1.0", "{variable}");
        assert!(!world.read("mlb.lock").contains("127.0.0.1"));

        drop(web);
        publish(&world, "lib", "2.0", "");
        let mirror = Web::of_folder(world.path("../index"));
        world.use_store("second").set(variable, &mirror.url);
        assert_eq!(wheels(&world, "--locked"), "app-1.0 backport-1.0 lib-1.0", "{variable}");
        assert_eq!(wheels(&world, "--update s"), "app-1.0 backport-1.0 lib-2.0", "{variable}");

        let lock = world.read("mlb.lock");
        pypi(&world, "['app', 'lib>9']", "python = '3.9'");
        world.mlb("realise").exits(1).says("`s` failed").says("cannot resolve");
        assert_eq!(world.read("mlb.lock"), lock);
    }
}

#[test]
fn another_index_gives_its_own_wheels_and_listed_hashes_are_checked() {
    for variable in ["PIP_INDEX_URL", "UV_DEFAULT_INDEX"] {
        let Some((world, web)) = with_index(variable) else { continue };
        wheel(&world, "../index/cuda/tool", "tool", "1.0.1", "");
        pypi(&world, "['tool']", "python = '3.12'");
        assert_eq!(wheels(&world, ""), "tool-1.0");
        pypi(&world, &format!("['--index-url {}/cuda', 'tool']", web.url), "python = '3.12'");
        assert_eq!(wheels(&world, ""), "tool-1.0.1", "{variable}");

        world.write("hashed.txt", format!("tool==1.0\\\n    --hash=sha256:{}\n", "0".repeat(64)));
        pypi(&world, "'hashed.txt'", "python = '3.12'");
        let digest = world.sh("sha256sum ../index/tool/*")[..64].to_owned();
        world.mlb("realise").exits(1).says(&digest);
        world.edit("hashed.txt", &"0".repeat(64), &digest);
        assert_eq!(wheels(&world, ""), "tool-1.0", "{variable}");
    }
}

#[test]
fn changing_one_requirement_downloads_one_wheel_even_on_another_machine() {
    let Some((mut world, web)) = indexes::with_index() else { return };
    let publish = |stem, requires| indexes::publish(&world, stem, requires);
    publish("app-1.0", "lib");
    publish("lib-1.0", "");
    publish("tool-1.0", "");
    pypi(&world, "['app', 'tool==1.0']", "python = '3.12'");
    world.realise("--push --remote ../remote");
    publish("tool-2.0", "");
    publish("lib-2.0", "");
    web.take_requests();

    world.edit("mlb.toml", "tool==1.0", "tool==2.0");
    assert_eq!(wheels(world.use_store("second"), "--remote ../remote"), "app-1.0 lib-1.0 tool-2.0");
    assert_eq!(web.take_downloads("-py3-none-any.whl"), "tool-2.0");
    assert_eq!(wheels(world.use_store("store"), "--locked"), "app-1.0 lib-1.0 tool-2.0");
    assert_eq!(web.take_downloads("-py3-none-any.whl"), "tool-2.0");
    assert_eq!(
        world.sh("find ../store/trees -name 'lib-*' -printf '%i\\n' | uniq -c | awk '{print $1}'"),
        "2\n"
    );
}

#[test]
fn a_pinned_wheel_is_not_downloaded_again_from_an_index_that_lists_no_digests() {
    let Some((world, web)) = with_index("PIP_INDEX_URL") else { return };
    pypi(&world, "['app']", "python = '3.12'");
    world.realise("");
    web.take_requests();
    world.edit("mlb.toml", "'app'", "'app', 'tool'");
    assert_eq!(wheels(&world, ""), "app-1.0 lib-1.0 tool-1.0");
    // uv reads what it cannot cache again.
    let mut requests = web.take_requests();
    requests.retain(|it| it.header("user-agent").is_none_or(|agent| !agent.starts_with("uv/")));
    assert_eq!(
        Vec::from_iter(requests.iter().map(|it| &it.path)),
        ["/tool/tool-1.0-py3-none-any.whl"]
    );
}

#[test]
fn requirements_files_are_read_as_people_write_them() {
    let Some((world, _web)) = with_index("PIP_INDEX_URL") else { return };
    publish(&world, "lib", "2.0", "");
    wheel(&world, "vendor", "own", "1.0", "");
    world.write("needs/all.txt", "\u{feff}# needs\r\n-r base.txt  # shared\r\n-c limits.txt\r\n\r\n../vendor/own-1.0-py3-none-any.whl\r\n");
    world.write("needs/base.txt", "  app \\\n  >=1\n");
    world.write("needs/limits.txt", "lib<2\n");
    let install = "[step.install]\ninputs = ['s']\ntools = ['python3']\nrun = 'python3 -m pip install --no-index -f /mlb/s -t $out app own'";
    pypi(&world, "'needs/all.txt'", install);
    assert_eq!(wheels(&world, "s install"), "app-1.0 lib-1.0 own-1.0");

    world.edit("needs/base.txt", "  app", "# a comment\napp");
    world.realise("install --locked").has("install=local");
    world.write("needs/limits.txt", "lib>=2\n");
    world.mlb("realise --locked").exits(2);
    assert_eq!(wheels(&world, ""), "app-1.0 lib-2.0 own-1.0");
    for (line, words) in
        [("app=1", "base.txt:1"), ("-r base.txt", "without end"), ("-r gone.txt", "cannot read")]
    {
        world.write("needs/base.txt", line);
        world.mlb("realise").exits(2).says(words);
    }
}

#[test]
fn a_file_inside_a_pinned_source_is_not_fetched_for_a_warm_run() {
    let Some((mut world, web)) = with_index("PIP_INDEX_URL") else { return };
    world.write("../index/requirements.txt", "tool\n");
    let rest = format!(
        "[source.code]\nurl = '{}/requirements.txt'\n[step.a]\ninputs = ['s']\nrun = 'ls /mlb/s > $out/f'",
        web.url
    );
    pypi(&world, "'code/requirements.txt'", &rest);
    assert_eq!(
        world.realise("a --push --remote ../remote").file("a", "f"),
        "tool-1.0-py3-none-any.whl"
    );
    web.take_requests();
    let warm = world.use_store("second").realise("a --locked --remote ../remote").has("a=remote");
    assert!(warm.source("code")["status"] == "skipped" && web.take_requests().is_empty());

    world.write("../index/requirements.txt", "lib\n");
    assert_eq!(world.realise("a --update code").file("a", "f"), "lib-1.0-py3-none-any.whl");
    world.write("../index/requirements.txt", "-r /etc/passwd\n");
    world.mlb("lock --update code").exits(1).says("outside its source");
}

#[test]
fn a_pylock_needs_no_resolver() {
    let Some((world, web)) = with_index("PIP_INDEX_URL") else { return };
    let package = |name: &str, marker: &str| {
        let file = format!("{name}/{name}-1.0-py3-none-any.whl");
        let (url, digest) =
            (format!("{}/{file}", web.url), world.sh(&format!("sha256sum ../index/{file}")));
        let windows = format!("{{ url = '{}/{name}-1.0-cp312-cp312-win_amd64.whl' }}", web.url);
        format!(
            "[[packages]]\nname = '{name}'\nmarker = \"{marker}\"\nwheels = [{windows}, {{ url = '{url}', hashes = {{ sha256 = '{}' }} }}]\n",
            &digest[..64]
        )
    };
    let lock = format!(
        "lock-version = '1.0'\n{}{}",
        package("lib", "os_name == 'posix'"),
        package("backport", "python_version < '3.10'")
    );
    world.write("pylock.toml", &lock);
    pypi(&world, "'pylock.toml'", "python = '3.12'");
    assert_eq!(wheels(&world, ""), "lib-1.0");
    assert_eq!(web.take_requests().len(), 1);
    world.write("pylock.toml", format!("{lock}[[packages]]\nname = 'onlysource'\nsdist = {{ url = '{}/onlysource-1.tar.gz' }}\n", web.url));
    world.mlb("realise").exits(1).says("no wheel of onlysource");
    assert!(web.take_requests().is_empty());
}

/// Writes a channel of packages given as `name-version[:dependency]`.
pub(crate) fn channel(world: &World, packages: &[&str]) {
    let mut records = serde_json::Map::new();
    for package in packages {
        let (stem, depends) = package
            .split_once(':')
            .map_or((*package, vec![]), |(stem, needed)| (stem, vec![needed]));
        let (name, version) = stem.split_once('-').unwrap();
        let mut record = serde_json::json!({"name": name, "version": version, "build": "0", "build_number": 0, "depends": depends, "subdir": "noarch", "noarch": "generic"});
        let file = format!("../channels/ours/noarch/{stem}-0.tar.bz2");
        if !world.path(&file).exists() {
            world.write("../unpacked/info/index.json", record.to_string());
            world.write("../unpacked/info/files", format!("share/{name}\n"));
            world.write(&format!("../unpacked/share/{name}"), version);
            world.sh(&format!("mkdir -p $(dirname {file}); tar -cjf {file} -C ../unpacked info/index.json info/files share/{name}; rm -r ../unpacked"));
        }
        record["sha256"] = world.sh(&format!("sha256sum {file}"))[..64].into();
        record["size"] = world.path(&file).metadata().unwrap().len().into();
        records.insert(format!("{stem}-0.tar.bz2"), record);
    }
    world.write(
        "../channels/ours/noarch/repodata.json",
        serde_json::json!({"info": {"subdir": "noarch"}, "packages": records}).to_string(),
    );
}

pub(crate) fn serve_channels(world: &mut World) -> Web {
    // A solver that missed the alias gets no further than this.
    world.set("https_proxy", format!("http://127.0.0.1:{}", free_port()));
    let web = Web::of_folder(world.path("../channels"));
    world.write(
        "../home/.condarc",
        format!(
            "channel_alias: {}\nnotify_outdated_conda: false\nnumber_channel_notices: 0\n",
            web.url
        ),
    );
    web
}

#[test]
fn conda_packages_are_solved_pinned_and_fetched_from_any_mirror() {
    for tool in ["micromamba", "conda"] {
        let mut world = World::new(
            "default = ['s']\n[source.s]\nconda = ['app', 'tool=1']\nchannels = ['ours']\n",
        );
        if !has(&["bzip2"]) || !world.lend(tool) {
            continue;
        }
        // The system's own may come first otherwise.
        let path = format!("{}:/usr/bin:/bin", world.path("../lent").display());
        world.set("PATH", path);
        channel(&world, &["app-1:zlib", "zlib-1", "tool-1"]);
        let web = serve_channels(&mut world);
        let explicit =
            "@EXPLICIT\n/mlb/s/zlib-1-0.tar.bz2\n/mlb/s/app-1-0.tar.bz2\n/mlb/s/tool-1-0.tar.bz2";
        assert_eq!(world.realise("").file("s", "explicit.txt"), explicit, "{tool}");
        assert!(!world.read("mlb.lock").contains("127.0.0.1"));

        channel(&world, &["app-1:zlib", "zlib-1", "zlib-2", "tool-1", "tool-2"]);
        web.take_requests();
        world.edit("mlb.toml", "tool=1", "tool=2");
        world.realise("");
        assert_eq!(web.take_downloads("-0.tar.bz2"), "tool-2", "{tool}");

        drop(web);
        let mirror = serve_channels(&mut world);
        world.use_store("second").realise("--locked");
        assert_eq!(mirror.take_downloads("-0.tar.bz2"), "app-1 tool-2 zlib-1", "{tool}");
        world.edit("mlb.toml", "tool=2", "nosuchpackage");
        world.mlb("realise").exits(1).says("cannot solve").says("nosuchpackage");
    }
}

#[test]
fn environment_files_and_explicit_files_install_without_a_network() {
    let Some((mut world, _index)) = with_index("PIP_INDEX_URL") else { return };
    if !has(&["bzip2"]) || !world.lend("micromamba") {
        return;
    }
    channel(&world, &["app-1:zlib", "zlib-1"]);
    let web = serve_channels(&mut world);
    world.write("environment.yml", "\u{feff}name: x\r\nchannels: [ours, nodefaults]\r\ndependencies:\r\n  - app  # why\r\n  - pip:\r\n    - tool\r\n");
    let install = "[source.c]\nconda = 'environment.yml'\n[step.env]\ninputs = ['c']\ntools = ['micromamba']\n\
                   run = 'micromamba create -y --offline -p $out -f /mlb/c/explicit.txt'";
    pypi(&world, "'environment.yml'", install);
    assert_eq!(world.realise("env").file("env", "share/zlib"), "1");
    assert_eq!(wheels(&world, ""), "tool-1.0");
    world.write("alone.toml", install);
    world.mlb("realise -f alone.toml env").exits(1).says("`pip:` list");

    let md5 = world.sh("md5sum ../channels/ours/noarch/zlib-1-0.tar.bz2")[..32].to_owned();
    world.write(
        "explicit.lock",
        format!(
            "# platform: linux-64\n@EXPLICIT\n{}/ours/noarch/zlib-1-0.tar.bz2#{md5}\n",
            web.url
        ),
    );
    world.edit("mlb.toml", "conda = 'environment.yml'", "conda = 'explicit.lock'");
    assert_eq!(world.realise("c").names("c"), "explicit.txt zlib-1-0.tar.bz2");
    world.edit("explicit.lock", &md5, &"0".repeat(32));
    world.mlb("realise c").exits(1).says(&md5);
}
