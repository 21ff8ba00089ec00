//! Makes a root filesystem of conda packages. Their prefix is `/usr`, and the C library is that of
//! the sysroot which conda's compilers build against.

use std::path::{Path, PathBuf};

use mlb_store::{Checkout, EPOCH, Meta, Node, Symlink, TreeId};

use super::{Prefix, Unpacked, conda_parts, read_in};
use crate::error::Result;
use crate::python::target::ARCH;
use crate::{Fetcher, ImageConfig};

/// What every system has. The libraries are those that manylinux wheels expect of it.
pub(crate) const BASE_PACKAGES: [&str; 14] = [
    "bash",
    "coreutils",
    "diffutils",
    "findutils",
    "gawk",
    "grep",
    "gzip",
    "sed",
    "tar",
    "ca-certificates",
    "tzdata",
    "libgcc",
    "libstdcxx",
    "libzlib",
];
const FILES: [(&str, &str); 4] = [
    ("etc/passwd", "root:x:0:0::/root:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n"),
    ("etc/group", "root:x:0:\nnogroup:x:65534:\n"),
    ("etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n"),
    ("etc/os-release", "NAME=\"mlb system\"\nID=mlb\n"),
];
/// Edits to GCC's settings, so that what it builds also runs elsewhere: no run path, no path into
/// `/mlb`, and none of the C++ library's symbols for other libraries to take by mistake.
const SPEC_EDITS: [(&str, &str); 2] = [
    ("-rpath /usr/lib ", "--exclude-libs libstdc++.a "),
    ("*cc1_options:\n", "*cc1_options:\n-ffile-prefix-map=/mlb/= "),
];

fn is_compiler(file: &str) -> bool {
    let name = conda_parts(file)[0];
    ["gcc_impl", "clang", "gfortran_impl"].iter().any(|start| name.starts_with(start))
}

/// The settings of a system that has the packages with these file names.
pub(crate) fn system_config<'a>(mut files: impl Iterator<Item = &'a str>) -> ImageConfig {
    let mut config = ImageConfig::default();
    // All files belong to root, so tar must not try to keep their owners.
    let always = [
        ("PATH", "/usr/local/bin:/usr/bin"),
        ("LANG", "C.UTF-8"),
        ("TAR_OPTIONS", "--no-same-owner"),
    ];
    // conda's Python would give each extension a run path into its own prefix.
    let to_build = [("LDSHARED", "cc -pthread -shared"), ("LDCXXSHARED", "c++ -pthread -shared")];
    let has_compiler = files.any(is_compiler);
    for (name, value) in always.into_iter().chain(to_build.into_iter().filter(|_| has_compiler)) {
        config.set_variable(name, value);
    }
    config
}

impl Fetcher<'_> {
    pub(crate) fn make_system(
        &self,
        packages: &[Unpacked],
        earlier: &[TreeId],
    ) -> Result<Checkout> {
        let mut prefix = Prefix::new(self, "/usr", None)?;
        prefix.add_conda(&Vec::from_iter(packages))?;
        let mut system = System { prefix, triple: format!("{ARCH}-conda-linux-gnu") };
        system.add_c_library(packages.iter().any(|package| is_compiler(&package.file)))?;
        system.add_plain_names()?;
        packages.iter().try_for_each(|package| system.adjust_gcc(package))?;
        system.into_root()?.finish(earlier)
    }
}

struct System<'a> {
    prefix: Prefix<'a>,
    triple: String,
}

impl<'a> System<'a> {
    fn names_in(&mut self, folder: &str) -> Vec<String> {
        let draft = &mut self.prefix.import.draft;
        let folder = draft
            .is_folder(folder.as_ref())
            .then(|| draft.folder(folder.as_ref(), &Meta::plain(0o755, EPOCH)));
        let names = folder.iter().flatten().flat_map(|folder| folder.names());
        names.map(|name| name.display().to_string()).collect()
    }

    /// Adds a symlink, unless something has its path already.
    fn link(&mut self, path: &str, target: &str) -> Result<()> {
        if self.prefix.import.draft.get(path.as_ref()).is_none() {
            self.prefix
                .import
                .put(path.as_ref(), Node::Symlink(Symlink::plain(target.as_ref(), EPOCH)))?;
        }
        Ok(())
    }

    fn add_c_library(&mut self, has_compiler: bool) -> Result<()> {
        let sysroot = format!("{}/sysroot", self.triple);
        let mut unused =
            Vec::from(["usr/share", "usr/lib64/locale/locale-archive.tmpl"].map(String::from));
        if !has_compiler {
            let for_linking = self.names_in(&format!("{sysroot}/usr/lib64")).into_iter();
            let for_linking =
                for_linking.filter(|name| name.ends_with(".a") || name.ends_with(".o"));
            unused.extend(
                for_linking.map(|name| format!("usr/lib64/{name}")).chain(["usr/include".into()]),
            );
        }
        for path in unused {
            self.prefix.import.draft.remove(&Path::new(&sysroot).join(path))?;
        }
        self.link("lib64", "lib")?;
        for folder in ["gconv", "locale"] {
            self.link(&format!("lib/{folder}"), &format!("../{sysroot}/usr/lib64/{folder}"))?;
        }
        // On Arm, programs look for the dynamic loader in `/lib`.
        for loader in self
            .names_in(&format!("{sysroot}/lib64"))
            .iter()
            .filter(|it| it.starts_with("ld-linux"))
        {
            self.link(&format!("lib/{loader}"), &format!("../{sysroot}/lib64/{loader}"))?;
        }
        for program in
            ["usr/bin/getconf", "usr/bin/getent", "usr/bin/iconv", "usr/bin/ldd", "usr/bin/locale"]
        {
            self.link(&program["usr/".len()..], &format!("../{sysroot}/{program}"))?;
        }
        Ok(())
    }

    /// Scripts call `sh`, `ar` and `strip`, which conda has under other names.
    fn add_plain_names(&mut self) -> Result<()> {
        let start = format!("{}-", self.triple);
        for name in self.names_in("bin") {
            name.strip_prefix(&start)
                .map_or(Ok(()), |plain| self.link(&format!("bin/{plain}"), &name))?;
        }
        self.link("bin/sh", "bash")
    }

    /// conda's C++ library is newer than any that manylinux allows, so it is linked statically.
    fn adjust_gcc(&mut self, package: &Unpacked) -> Result<()> {
        let entries = package.entries().into_iter().map(|(path, _)| path);
        let own: Vec<PathBuf> = entries
            .filter(|path| path.starts_with("lib/gcc") && path.iter().count() == 5)
            .collect();
        for path in own {
            let text = if path.ends_with("libstdc++.so") {
                "INPUT(-l:libstdc++.a)\n".to_owned()
            } else if let Some(specs) = path
                .to_string_lossy()
                .ends_with("specs")
                .then(|| read_in(&package.files, &path))
                .transpose()?
                .flatten()
            {
                let specs = package.with_prefix(&path, specs, "/usr")?;
                SPEC_EDITS.iter().fold(specs, |specs, (old, new)| specs.replace(old, new))
            } else {
                continue;
            };
            let node = self.prefix.written(0o644, text.as_bytes())?;
            self.prefix.import.put(&path, node)?;
        }
        Ok(())
    }

    /// Moves the prefix to `/usr`, and adds what lies around it.
    fn into_root(mut self) -> Result<Prefix<'a>> {
        let import = &mut self.prefix.import;
        let usr = std::mem::take(&mut import.draft).finish();
        import.draft.put("usr".as_ref(), Node::Folder(usr), &Meta::plain(0o755, EPOCH))?;
        for (folder, mode) in
            [("tmp", 0o1777), ("var/tmp", 0o1777), ("root", 0o755), ("home", 0o755), ("opt", 0o755)]
        {
            import.folder_with(folder.as_ref(), Meta::plain(mode, EPOCH))?;
        }
        for (path, text) in FILES {
            import.file(path.as_ref(), 0o644, text.len() as u64, &mut text.as_bytes())?;
        }
        let c_library = format!("usr/{}/sysroot/lib64", self.triple);
        let certificates = ("etc/ssl/certs/ca-certificates.crt", "/usr/ssl/cacert.pem");
        for (path, target) in [
            ("bin", "usr/bin"),
            ("sbin", "usr/bin"),
            ("lib", "usr/lib"),
            ("lib64", &c_library),
            certificates,
        ] {
            self.link(path, target)?;
        }
        Ok(self.prefix)
    }
}
