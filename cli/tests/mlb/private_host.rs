//! Hosts whose system folders a test may change. They lie in `../host`, and mlb runs there under bwrap.

use crate::machines::filter;
use crate::support::{NOBODY, World, has, is_root};

/// What a machine allows mlb.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Allows {
    All,
    /// As in a default container: steps are watched, but have no sandbox.
    Watching,
    Namespaces,
    Neither,
}

pub(crate) const EVERY_KIND: [Allows; 4] =
    [Allows::All, Allows::Watching, Allows::Namespaces, Allows::Neither];

/// A whole system of bash and a static busybox, which is quickly hashed.
const SMALL_SYSTEM: &str = r#"mkdir -p ../host/{usr/{bin,lib,lib64,local/bin,include,share},etc,mlb,opt,tmp,var/tmp,dev,proc,sys}
cd ../host
for top in bin lib lib64; do ln -s usr/$top $top; done
for library in $(ldd /bin/bash "$MLB" | grep -o '\s/\S*' | sort -u); do install -D $library .$library; done
cp /bin/bash /bin/busybox usr/bin
busybox --list | grep -vx 'busybox\|bash' | xargs -I NAME ln -s busybox usr/bin/NAME
printf 'ID=small\nVERSION_ID=1\n' > etc/os-release"#;

fn world(recipe: &str, user: Option<u32>, binds: &str) -> World {
    let mut world = World::of_user(recipe, user);
    let around = world.path("../").display().to_string();
    let as_user = user.map(|id| format!("setpriv --reuid {id} --regid {id} --clear-groups"));
    let script = format!(
        r#"host={around}$HOST
           exec {} bwrap {binds} --dev-bind /dev /dev --dev-bind /proc /proc --bind {around} {around} \
             --ro-bind "$MLB" "$MLB" --die-with-parent --seccomp 9 "$MLB" "$@" 9< {around}filter"#,
        as_user.unwrap_or_default()
    );
    world.write_script("../launcher", &script);
    world.launcher = Some(world.path("../launcher"));
    world.on_host("host").allow(Allows::All);
    world
}

pub(crate) fn small_as(recipe: &str, user: Option<u32>) -> Option<World> {
    has(&["bwrap", "busybox"]).then(|| {
        let world = world(recipe, user, "--bind $host /");
        world.sh(SMALL_SYSTEM);
        // Makes the mount points, which would otherwise change the host on the first run.
        world.mlb("--version").exits(0);
        world
    })
}

pub(crate) fn small(recipe: &str) -> Option<World> {
    small_as(recipe, None)
}

/// Small hosts for the current user and, if that is root, for an ordinary one.
pub(crate) fn small_for_each_user(recipe: &str) -> impl Iterator<Item = World> {
    let users = [None].into_iter().chain(is_root().then_some(Some(NOBODY)));
    users.filter_map(|user| small_as(recipe, user))
}

/// This machine's own system, but for `/usr/local` and the dynamic loader's cache.
pub(crate) fn with_own_usr_local(recipe: &str, programs: &[&str]) -> Option<World> {
    (has(&["bwrap"]) && has(programs)).then(|| {
        let binds = "--dev-bind / / --bind $host/usr/local /usr/local --bind $host/etc/ld.so.cache /etc/ld.so.cache";
        let world = world(recipe, None, binds);
        world.sh("mkdir -p ../host/{etc,usr/local/{bin,lib,include}}; cp /etc/ld.so.cache ../host/etc");
        world
    })
}

impl World {
    /// Runs mlb on the host in `../NAME` from now on.
    pub(crate) fn on_host(&mut self, name: &str) -> &mut Self {
        self.set("HOST", name)
    }

    pub(crate) fn allow(&mut self, allows: Allows) -> &mut Self {
        let denied: &[_] = match allows {
            Allows::All => &[],
            Allows::Watching => &[libc::SYS_unshare],
            Allows::Namespaces => &[libc::SYS_seccomp],
            Allows::Neither => &[libc::SYS_unshare, libc::SYS_seccomp],
        };
        self.write("../filter", filter(denied));
        self
    }

    /// Runs a script in the root folder of the present host.
    pub(crate) fn change_host(&self, script: &str) {
        self.sh(&format!("cd ../$HOST; {script}"));
    }
}
