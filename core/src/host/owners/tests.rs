use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use mlb_store::cloud::Variables;
use tempfile::TempDir;

use super::*;

fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let root = TempDir::new().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}

fn shown(owner: Option<Arc<Package>>) -> String {
    owner.map(|it| format!("{} {}", it.name, it.version)).unwrap_or_default()
}

#[track_caller]
fn check_system(root: &TempDir, host: &Host, expected: &[(&str, &str)]) {
    let system = SystemPackages::read(&root.path().canonicalize().unwrap(), host);
    for (path, owner) in expected {
        assert_eq!(shown(system.owner(Path::new(path))), *owner, "{path}");
    }
}

#[test]
fn dpkg_is_read_with_a_merged_usr_two_architectures_and_a_diversion() {
    let status = [("sed", "amd64"), ("zlib1g", "amd64"), ("zlib1g", "i386"), ("wrap", "all")]
        .map(|(name, it)| format!("Package: {name}\nArchitecture: {it}\nVersion: 1:2.0-1\n\n"));
    let root = folder_with(&[
        ("var/lib/dpkg/status", &status.concat()),
        ("var/lib/dpkg/info/sed.list", "/lib\n/bin/sed\n/usr/bin/tool\n"),
        ("var/lib/dpkg/info/wrap.list", "/usr/bin/tool\n"),
        ("var/lib/dpkg/info/zlib1g:amd64.list", "/lib\n/lib/64/libz.so\n/usr/share/z\n"),
        ("var/lib/dpkg/info/zlib1g:i386.list", "/lib\n/lib/32/libz.so\n/usr/share/z\n"),
        ("var/lib/dpkg/diversions", "/usr/bin/tool\n/usr/bin/tool.real\nwrap\n"),
        ("usr/lib/file", ""),
        ("bin/sed", ""),
    ]);
    symlink("usr/lib", root.path().join("lib")).unwrap();
    let expected = [
        ("/usr/lib/64/libz.so", "zlib1g 1:2.0-1"),
        ("/usr/lib/32/libz.so", "zlib1g 1:2.0-1"),
        ("/usr/share/z", "zlib1g 1:2.0-1"),
        ("/usr/bin/tool", "wrap 1:2.0-1"),
        ("/bin/sed", "sed 1:2.0-1"),
        ("/usr/bin/sed", ""),
        ("/lib", ""),
    ];
    check_system(&root, &Host::default(), &expected);
}

#[test]
fn apk_and_pacman_are_read() {
    let root = folder_with(&[
        (
            "lib/apk/db/installed",
            "P:musl\nV:1.2-r4\nF:lib\nR:a\nR:b\n\nP:zlib\nV:1.3-r0\nF:usr/lib\nR:z\n",
        ),
        ("var/lib/pacman/local/gcc-libs-14.1-2/files", "%FILES%\nusr/\nusr/g\n\n%BACKUP%\netc/x\n"),
        ("var/lib/pacman/local/ALPM_DB_VERSION", "9"),
    ]);
    let expected = [
        ("/lib/b", "musl 1.2-r4"),
        ("/usr/lib/z", "zlib 1.3-r0"),
        ("/usr/g", "gcc-libs 14.1-2"),
        ("/etc/x", ""),
    ];
    check_system(&root, &Host::default(), &expected);
}

#[test]
fn rpm_is_asked() {
    let script =
        "#!/bin/sh\nprintf 'gpg-pubkey 1-2\\nbash 5.1-6.el9\\n/usr/bin/bash\\n/usr/a b\\n'";
    let root = folder_with(&[("var/lib/rpm/rpmdb.sqlite", ""), ("rpm", script)]);
    fs::set_permissions(root.path().join("rpm"), fs::Permissions::from_mode(0o755)).unwrap();
    let env = Variables([("PATH".into(), root.path().display().to_string())].into());
    let expected = [("/usr/bin/bash", "bash 5.1-6.el9"), ("/usr/a b", "bash 5.1-6.el9")];
    check_system(&root, &Host { env, ..Host::default() }, &expected);
}

#[test]
fn a_prefix_has_packages_of_conda_and_of_pip_which_own_only_files_that_exist() {
    let record = "torch/a.py,sha256=x,1\r\n\"torch/b,c.py\",,\r\n../../../bin/torchrun,,\r\n";
    let root = folder_with(&[
        ("conda-meta/lib-z-1.3-h0_1.json", r#"{"files": ["lib/\u00e9.so", "lib/z", "bin/z"]}"#),
        ("conda-meta/pytorch-1.0-0.json", r#"{"files":["lib/python3/site-packages/torch/a.py"]}"#),
        ("conda-meta/cut-1-0.json", r#"{"files": ["lib/cut"#),
        ("lib/python3/site-packages/My_Torch-2.5.1+cu124.dist-info/RECORD", record),
    ]);
    let host = Host::default();
    let owners = Owners::new(&host);
    let owner = |path| shown(owners.of_path(&root.path().join(path)));
    assert_eq!(
        ["lib/é.so", "bin/z", "lib/cut"].map(owner),
        ["lib-z 1.3-h0_1", "lib-z 1.3-h0_1", ""]
    );
    let of_torch = [
        "lib/python3/site-packages/torch/a.py",
        "lib/python3/site-packages/torch/b,c.py",
        "bin/torchrun",
    ];
    assert_eq!(of_torch.map(owner), ["my-torch 2.5.1+cu124"; 3]);

    let used = [("bin/z", "program 1"), ("lib/z", "link to y"), ("bin/torchrun", ABSENT)]
        .map(|(path, state)| (format!("file {}/{path}", root.path().display()), state.into()));
    assert_eq!(owners.versions(&used.into()), [("lib-z".into(), "1.3-h0_1".into())].into());
}
