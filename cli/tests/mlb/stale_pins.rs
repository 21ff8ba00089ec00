//! A pin of Python packages follows all that the project says, and nothing that only its user has set.

use serde_json::json;

use crate::indexes::{
    PASSWORD, inside, install, installed, project, publish, publish_conda, publish_conda_python,
    publish_sdist, publish_with, with_channels, with_index,
};
use crate::support::{World, has};

#[test]
fn a_variable_anywhere_in_a_url_is_pinned_by_its_name() {
    let Some((mut world, web)) = with_index() else { return };
    let sdist = publish_sdist(&world, "plain-1.0", "", &[]);
    world.sh(&format!("mkdir ../index/{PASSWORD}; mv {sdist} ../index/{PASSWORD}"));
    world.write("requirements.txt", format!("plain @ {}/${{PLACE}}/plain-1.0.tar.gz", web.url));
    install(world.set("PLACE", PASSWORD), "pypi = 'requirements.txt'", "");
    for store in ["first", "second"] {
        assert_eq!(installed(&world.use_store(store).realise("")), "plain-1.0");
        assert!(!world.holds_text("mlb.lock", PASSWORD));
        assert_eq!(world.sh(&format!("grep -rlF {PASSWORD} ../{store} || :")), "");
    }
}

#[test]
fn a_local_project_that_has_come_to_need_more_is_not_installed_without_it() {
    let Some((world, _web)) = with_index() else { return };
    publish(&world, "lib-1.0", "");
    project(&world, "own", "own-1.0", "dynamic = ['dependencies']");
    world.write("own/build.py", "import shutil; shutil.copy('lists/base', 'requirements.txt')");
    world.write("own/lists/base", "");
    install(&world, "pypi = ['./own']", "");
    assert_eq!(installed(&world.realise("")), "own-1.0");
    world.write("own/lists/base", "lib");
    world.mlb("realise").exits(1).says("own requires lib").says("--update deps");
}

#[test]
fn a_workspaces_root_counts_and_the_users_variables_do_not() {
    let Some((mut world, _web)) = with_index() else { return };
    for stem in ["lib-1.0", "lib-2.0", "feat-9.0"] {
        publish(&world, stem, "");
    }
    project(&world, "packages/feat", "feat-0.1", "");
    project(&world, "packages/app", "app-0.1", "dependencies = ['feat', 'lib']");
    let root = "[tool.uv]\nworkspace.members = ['packages/*']\nsources.feat.workspace = true\n";
    world.write("pyproject.toml", root);
    install(world.set("UV_NO_SOURCES", "1"), "pypi = 'packages/app/pyproject.toml'", "");
    assert_eq!(installed(&world.realise("")), "feat-0.1 lib-2.0");
    world.write("pyproject.toml", format!("{root}package = false\n"));
    world.realise("--locked");
    world.write("pyproject.toml", format!("{root}constraint-dependencies = ['lib<2']\n"));
    assert_eq!(installed(&world.realise("")), "feat-0.1 lib-1.0");
}

#[test]
fn a_lock_that_moves_a_project_to_another_folder_is_followed() {
    let Some((world, _web)) = with_index() else { return };
    install(&world, "pypi = 'pylock.toml'", "");
    for folder in ["a", "b"] {
        project(&world, folder, "own-1.0", "");
        world.write(&format!("{folder}/own.py"), format!("print('{folder}')"));
        let package = format!("[[packages]]\nname = 'own'\ndirectory.path = '{folder}'\n");
        world.write("pylock.toml", format!("lock-version = '1.0'\n{package}"));
        assert_eq!(inside(&world, "env", "python -I -m own"), folder);
    }
    install(&world, "pypi = 'pylock.toml'\ngroups = ['tset']", "");
    world.mlb("realise").exits(1).says("no group `tset`");
}

#[test]
fn each_option_of_a_line_is_honoured() {
    let Some((world, _web)) = with_index() else { return };
    publish(&world, "lib-1.0", "");
    publish_with(&world, "other", "lib-2.0rc1", "", &[]);
    install(&world, "pypi = ['--pre --find-links ../index/other/lib', 'lib']", "");
    assert_eq!(installed(&world.realise("")), "lib-2.0rc1");
}

#[test]
fn a_commit_does_not_rebuild_a_project_that_never_asks_git() {
    let Some((world, _web)) = with_index().filter(|_| has(&["git"])) else { return };
    project(&world, "own", "own-1.0", "dynamic = ['version']");
    // uv refuses a version that is both given and dynamic, so a lock names the folder.
    let package = "[[packages]]\nname = 'own'\ndirectory.path = 'own'\n";
    world.write("pylock.toml", format!("lock-version = '1.0'\n{package}"));
    install(&world, "pypi = 'pylock.toml'", "");
    world.sh(
        "git init -q; git add own; git -c user.name=t -c user.email=t@example.org commit -qm one",
    );
    world.realise("");
    world.sh("git tag v3.0");
    world.realise("").has("venv=local env=local");
}

#[test]
fn a_conda_source_cannot_swap_the_python_under_installed_packages() {
    let mut world = World::new("");
    let Some(_web) = with_channels(&mut world) else { return };
    publish_conda_python(&world, "ours");
    publish_conda(&world, "ours", "pip-1-0", json!({}), &[("share/pip", "")]);
    publish_conda(&world, "ours", "python-3.99.0-0", json!({}), &[("share/python", "")]);
    let source = |name, spec| format!("[source.{name}]\nconda = ['{spec}']\nchannels = ['ours']\n");
    let steps = "[step.env]\ninstall = ['old']\n[step.app]\nextends = 'env'\ninstall = ['new']\n";
    world.write("mlb.toml", source("old", "python<3.99") + &source("new", "python") + steps);
    world.mlb("realise").exits(1).says("has Python 3.99.0");
}
