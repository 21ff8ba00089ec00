//! Python indexes and conda channels with small packages made here, and recipes that install from them.

use serde_json::{Value, json};

use crate::packages::serve_channels;
use crate::servers::{Request, Web, reply, serve};
use crate::support::{Run, World, has};

/// Paths, each with its text.
pub(crate) type Files<'a> = &'a [(&'a str, &'a str)];

/// A build backend. Its wheel has the project's modules, as they are after any `build.py` has run.
const BACKEND: &str = r#"
import glob, os, runpy, tomllib, zipfile

def metadata():
    project = tomllib.load(open("pyproject.toml", "rb"))["project"]
    needs = project.get("dependencies") or (open("requirements.txt").read().split() if os.path.exists("requirements.txt") else [])
    lines = ["Metadata-Version: 2.1", "Name: " + project["name"], "Version: " + project["version"]]
    for extra, more in project.get("optional-dependencies", {}).items():
        lines.append("Provides-Extra: " + extra)
        needs += [f"{line}; extra == '{extra}'" for line in more]
    lines += ["Requires-Dist: " + line for line in needs]
    return project["name"].replace("-", "_") + "-" + project["version"], "\n".join(lines) + "\n"

def prepare_metadata_for_build_wheel(folder, *_):
    stem, text = metadata()
    os.mkdir(f"{folder}/{stem}.dist-info")
    open(f"{folder}/{stem}.dist-info/METADATA", "w").write(text)
    return stem + ".dist-info"

def build_wheel(folder, *_):
    if os.path.exists("build.py"):
        runpy.run_path("build.py")
    stem, text = metadata()
    with zipfile.ZipFile(f"{folder}/{stem}-py3-none-any.whl", "w") as wheel:
        for module in sorted(set(glob.glob("*.py")) - {"build.py"}):
            wheel.writestr(module, open(module).read())
        wheel.writestr(stem + ".dist-info/METADATA", text)
        wheel.writestr(stem + ".dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(stem + ".dist-info/RECORD", "")
    return stem + "-py3-none-any.whl"
"#;

pub(crate) const VENV: &str =
    "[step.venv]\ntools = ['python3']\nrun = 'python3 -m venv --without-pip $out'\n";

/// Answers as an index does, with the pages that `list_in_index` has written.
fn answer_as_index(folder: &std::path::Path, request: &Request) -> Vec<u8> {
    let page = std::fs::read(folder.join(request.path.trim_start_matches('/')).join("index.html"));
    page.map_or_else(
        |_| serve(folder, request),
        |it| reply(200, "Content-Type: text/html\r\n", &it),
    )
}

/// A world with uv, whose default index is the folder `../index/main`. The server has all of `../index`.
pub(crate) fn with_index() -> Option<(World, Web)> {
    let mut world = World::new("");
    if !has(&["zip", "python3", "pip3"]) || !world.lend("uv") {
        return None;
    }
    let folder = world.path("../index");
    let web = Web::new(move |request| answer_as_index(&folder, request));
    world.set("UV_DEFAULT_INDEX", format!("{}/main", web.url));
    publish_with(&world, "main", "backend-1.0", "", &[("backend.py", BACKEND)]);
    Some((world, web))
}

pub(crate) const PASSWORD: &str = "hunter2hunter2";

/// Serves `../index` to the user `me` with the [`PASSWORD`].
pub(crate) fn private_index(world: &World) -> Web {
    let folder = world.path("../index");
    Web::new(move |request| match request.header("authorization") {
        Some("Basic bWU6aHVudGVyMmh1bnRlcjI=") => answer_as_index(&folder, request),
        _ => reply(401, "WWW-Authenticate: Basic realm=\"index\"\r\n", b""),
    })
}

pub(crate) fn sha256(world: &World, file: &str) -> String {
    world.sh(&format!("sha256sum '{file}'"))[..64].to_owned()
}

fn write_all(world: &World, folder: &str, files: Files) {
    files.iter().for_each(|(path, text)| world.write(&format!("{folder}/{path}"), text));
}

/// Puts a file of an index on its project's page, with its present digest.
pub(crate) fn list_in_index(world: &World, file: &str) {
    let (folder, name) = file.rsplit_once('/').unwrap();
    let page = format!("{folder}/index.html");
    let old = std::fs::read_to_string(world.path(&page)).unwrap_or_default();
    let others = old.lines().filter(|line| !line.contains(name)).map(|line| format!("{line}\n"));
    let (others, digest) = (String::from_iter(others), sha256(world, file));
    let has_metadata = world.path(&format!("{file}.metadata")).exists();
    let attribute = if has_metadata { " data-core-metadata=\"true\"" } else { "" };
    world.write(
        &page,
        format!("{others}<a href=\"{name}#sha256={digest}\"{attribute}>{name}</a>\n"),
    );
}

/// Publishes the wheel `NAME-VERSION` on the default index. Its one module has a `VERSION`.
pub(crate) fn publish(world: &World, stem: &str, requires: &str) -> String {
    publish_with(world, "main", stem, requires, &[])
}

/// Gives the wheel's path.
pub(crate) fn publish_with(
    world: &World,
    index: &str,
    stem: &str,
    requires: &str,
    files: Files,
) -> String {
    let (name, version) = stem.split_once('-').unwrap();
    let requires = String::from_iter(requires.lines().map(|it| format!("Requires-Dist: {it}\n")));
    let metadata = format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}");
    let tags = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n";
    let info = [("METADATA", &*metadata), ("WHEEL", tags), ("RECORD", "")];
    write_all(world, &format!("../unpacked/{stem}.dist-info"), &info);
    world.write(&format!("../unpacked/{name}.py"), format!("VERSION = '{version}'\n"));
    write_all(world, "../unpacked", files);
    let file = format!("../index/{index}/{name}/{stem}-py3-none-any.whl");
    world.write(&format!("{file}.metadata"), metadata);
    world.sh(&format!("(cd ../unpacked; zip -qrD - .) > {file}; rm -r ../unpacked"));
    list_in_index(world, &file);
    file
}

/// Writes the sources of `NAME-VERSION`. `rest` continues the `project` table of its `pyproject.toml`.
pub(crate) fn project(world: &World, folder: &str, stem: &str, rest: &str) {
    let (name, version) = stem.split_once('-').unwrap();
    let system = "[build-system]\nrequires = ['backend']\nbuild-backend = 'backend'";
    let text = format!("{system}\n[project]\nname = '{name}'\nversion = '{version}'\n{rest}\n");
    world.write(&format!("{folder}/pyproject.toml"), text);
    world.write(&format!("{folder}/{name}.py"), format!("VERSION = '{version}'\n"));
}

/// Publishes an sdist on the default index, and gives its path. Only its build can tell its dependencies.
pub(crate) fn publish_sdist(world: &World, stem: &str, requires: &str, files: Files) -> String {
    let ((name, version), folder) = (stem.split_once('-').unwrap(), format!("../unpacked/{stem}"));
    project(world, &folder, stem, "dynamic = ['dependencies']");
    let info = format!("Metadata-Version: 1.1\nName: {name}\nVersion: {version}\n");
    write_all(world, &folder, &[("requirements.txt", requires), ("PKG-INFO", &info)]);
    write_all(world, &folder, files);
    let file = format!("../index/main/{name}/{stem}.tar.gz");
    world.sh(&format!(
        "mkdir -p $(dirname {file}); tar -czf {file} -C ../unpacked {stem}; rm -r ../unpacked"
    ));
    list_in_index(world, &file);
    file
}

/// Writes a recipe whose step `env` installs `deps` onto a venv of the host's Python. `source` and `step`
/// continue the tables of those two.
pub(crate) fn install(world: &World, source: &str, step: &str) {
    let env = "[step.env]\nextends = 'venv'\ninstall = ['deps']";
    world.write(
        "mlb.toml",
        format!("default = ['env']\n[source.deps]\n{source}\n{VENV}{env}\n{step}\n"),
    );
}

/// The Python packages in the step `env`, as `NAME-VERSION`.
pub(crate) fn installed(run: &Run) -> String {
    let names = run.names("env");
    let stems =
        names.split(' ').filter_map(|path| path.strip_suffix(".dist-info/")?.rsplit('/').next());
    Vec::from_iter(stems).join(" ")
}

/// Where the packages of the step `env` came from.
pub(crate) fn origins(run: &Run) -> String {
    let counts = &run.step("env")["packages"];
    ["local", "remote", "built"].map(|origin| format!("{origin}={}", counts[origin])).join(" ")
}

/// What a script prints in a step's environment.
#[track_caller]
pub(crate) fn inside(world: &World, step: &str, script: &str) -> String {
    let child = world.with_script(&format!("run -q {step}"), script).spawn().unwrap();
    Run::of(child).exits(0).stdout.trim().to_owned()
}

/// Gives the world micromamba, and serves each folder of `../channels` under its name.
pub(crate) fn with_channels(world: &mut World) -> Option<Web> {
    (has(&["bzip2"]) && world.lend("micromamba")).then(|| serve_channels(world))
}

/// Publishes the conda package `NAME-VERSION-BUILD`, and gives its path. `fields` go into its record.
pub(crate) fn publish_conda(
    world: &World,
    channel: &str,
    stem: &str,
    fields: Value,
    files: Files,
) -> String {
    let [name, version, build] = Vec::from_iter(stem.split('-'))[..] else { panic!("{stem}") };
    let mut record = json!({"name": name, "version": version, "build": build, "build_number": 0,
                            "depends": [], "subdir": "noarch", "noarch": "generic"});
    record.as_object_mut().unwrap().extend(fields.as_object().cloned().unwrap_or_default());
    world.write("../unpacked/info/index.json", record.to_string());
    write_all(world, "../unpacked", files);
    let folder = format!("../channels/{channel}/noarch");
    let file = format!("{folder}/{stem}.tar.bz2");
    world.sh(&format!(
        "mkdir -p {folder}; cd ../unpacked; find * ! -type d ! -path 'info/*' > info/files
         tar -cjf {file} *; rm -r ../unpacked"
    ));
    record["sha256"] = sha256(world, &file).into();
    record["size"] = world.path(&file).metadata().unwrap().len().into();
    let listing = format!("{folder}/repodata.json");
    let old = std::fs::read(world.path(&listing)).map(|it| serde_json::from_slice(&it).unwrap());
    let mut all: Value = old.unwrap_or(json!({"info": {"subdir": "noarch"}}));
    all["packages"][format!("{stem}.tar.bz2")] = record;
    world.write(&listing, all.to_string());
    file
}

/// The version of the host's Python, with three numbers.
pub(crate) fn hosts_python(world: &World) -> String {
    world.sh("python3 -V").trim().trim_start_matches("Python ").to_owned()
}

/// Publishes a conda package of Python, and gives its path. It is a venv of the host's, which is quick to make.
pub(crate) fn publish_conda_python(world: &World, channel: &str) -> String {
    world.sh(
        "python3 -m venv --without-pip ../unpacked; rm ../unpacked/lib64 ../unpacked/bin/?ctivate*",
    );
    publish_conda(world, channel, &format!("python-{}-0", hosts_python(world)), json!({}), &[])
}
