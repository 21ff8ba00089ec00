//! A trace of system calls is played onto a model of a disk that keeps only what was synced.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::support::{World, has};

const CALLS: &str = "write,pwrite64,writev,copy_file_range,sendfile,fsync,fdatasync,syncfs,rename,renameat,renameat2,link,linkat";

#[derive(Default)]
struct Disk {
    /// Files whose bytes a power cut may lose.
    unsynced_contents: BTreeSet<PathBuf>,
    /// Published names that it may lose.
    unsynced_names: BTreeSet<PathBuf>,
    published: Vec<&'static str>,
}

/// Each kind may be published only when those before it are on the disk.
const ORDERS: [&[&str]; 3] = [
    &["/store/trees/", "/store/listings/", "/store/results/"],
    &["/remote/v1/packs/", "/remote/v1/manifests/", "/remote/v1/results/"],
    &["/project/mlb.lock"],
];

fn is_of(kind: &str, path: &Path) -> bool {
    path.to_str().unwrap().contains(kind)
}

impl Disk {
    fn play(&mut self, call: &str, arguments: &str) {
        let between = |open, close| {
            let parts = arguments.split([open, close]).skip(1).step_by(2);
            parts.map(PathBuf::from).collect::<Vec<_>>()
        };
        let (descriptors, names) = (between('<', '>'), between('"', '"'));
        match call {
            "write" | "pwrite64" | "writev" | "sendfile" => {
                _ = self.unsynced_contents.insert(descriptors[0].clone())
            }
            "copy_file_range" => _ = self.unsynced_contents.insert(descriptors[1].clone()),
            "syncfs" => (self.unsynced_contents, self.unsynced_names) = Default::default(),
            "fsync" | "fdatasync" => {
                self.unsynced_contents.remove(&descriptors[0]);
                self.unsynced_names.retain(|name| name.parent() != Some(&descriptors[0]));
            }
            // Links between checkouts are made by descriptor, to files that are published already.
            _ if names[0].is_relative() => {}
            _ => self.name_anew(&names[0], &names[1], call.starts_with("rename")),
        }
    }

    fn name_anew(&mut self, from: &Path, to: &Path, is_moved: bool) {
        let inside = self.unsynced_contents.iter().filter_map(|path| path.strip_prefix(from).ok());
        let mut moved: Vec<PathBuf> = inside.map(|rest| to.iter().chain(rest).collect()).collect();
        // A step writes under other paths, in its own mounts.
        if from.iter().any(|part| part == "out") {
            moved.push(to.into());
        }
        self.unsynced_contents.retain(|path| !(is_moved && path.starts_with(from)));
        for order in ORDERS {
            let Some(rank) = order.iter().position(|kind| is_of(kind, to)) else { continue };
            assert!(moved.is_empty(), "{} is published before {moved:?} is synced", to.display());
            let is_earlier = |name: &&PathBuf| order[..rank].iter().any(|kind| is_of(kind, name));
            let unsynced = self.unsynced_names.iter().find(is_earlier);
            assert_eq!(unsynced, None, "{} is published before that name is synced", to.display());
            self.unsynced_names.insert(to.into());
            self.published.push(order[rank]);
        }
        self.unsynced_contents.extend(moved);
    }
}

/// Gives the kinds that were published.
fn trace(world: &World, call: &str) -> BTreeSet<&'static str> {
    // With -z, a call is printed whole when it has succeeded.
    world.sh(&format!("strace -fyzqq -s0 -e signal=none -e trace={CALLS} -o ../trace $MLB {call}"));
    let mut disk = Disk::default();
    for line in world.read("../trace").lines() {
        let (call, arguments) =
            line.split_once(' ').unwrap().1.trim().split_once('(').unwrap_or_default();
        if CALLS.split(',').any(|known| known == call) {
            disk.play(call, arguments);
        }
    }
    assert_eq!(disk.unsynced_names, BTreeSet::new(), "`{call}` ended too early");
    disk.published.into_iter().collect()
}

#[test]
fn nothing_is_published_before_what_it_rests_on_is_synced() {
    if !has(&["strace"]) {
        return;
    }
    // A few files are synced one by one, and many at once.
    for files in [3, 100] {
        let world = World::new("");
        world.write("src/large", vec![7; 2 << 20]);
        world.write("../blob", "bytes");
        world.write("mlb.toml", format!(
            "[source.code]\npath = 'src'\n[source.blob]\nurl = 'file://{}'\n\
             [step.a]\ninputs = ['code', 'blob']\nrun = 'for n in $(seq {files}); do seq $n 20000 > $out/$n; done; cp $out/1 $out/twin'\n\
             [step.b]\nextends = 'a'\nrun = 'echo more >> $out/2'\n",
            world.path("../blob").display()
        ));
        // One tree at a time, so that whatever is unsynced belongs to it.
        let calls = ["realise code", "realise blob", "realise b", "cache push --remote ../remote"];
        let published: BTreeSet<_> = calls.iter().flat_map(|call| trace(&world, call)).collect();
        assert_eq!(published, ORDERS.concat().into_iter().collect());

        // Results from a remote are not synced: they can be had again, and a cut one is noticed.
        world.sh(
            "rm -r ../store; $MLB realise code; $MLB realise b --no-download --remote ../remote",
        );
        for step in ["a", "b"] {
            let published = trace(&world, &format!("realise {step} --no-build --remote ../remote"));
            assert_eq!(published, ORDERS[0][..2].iter().copied().collect());
        }
    }
}
