//! A step that hits in a cache never opens what the cache's writer used, and yet depends on it.

use crate::private_host::{small, with_own_usr_local};

#[test]
fn ccache_serves_only_where_the_assembler_is_the_same() {
    for path in ["", "[cache.ccache]\npath = '../objects'\n"] {
        let recipe = format!(
            "[source.code]\npath = 'code'\n[step.a]\nworkdir = 'code'\ncaches = ['ccache']
run = 'ccache gcc -B /usr/local/bin -c a.c; cat a.o > $out/f'\n{path}"
        );
        let Some(mut world) = with_own_usr_local(&recipe, &["ccache", "gcc"]) else { return };
        let assembler = r#"while [ $1 != -o ]; do shift; done; echo old $(date +%N) > $2"#;
        world.write_script("../host/usr/local/bin/as", assembler);
        world.write("code/a.c", "int a;\n");
        let first = world.realise("--remote ../remote --push").file("a", "f");

        world.use_store("second").write("code/README", "");
        assert_eq!(world.realise("--remote ../remote").has("a=built").file("a", "f"), first);
        world.edit("../host/usr/local/bin/as", "old", "new");
        let run = world.realise("--remote ../remote").has("a=built").says("/usr/local/bin/as");
        assert!(run.file("a", "f").starts_with("new "), "{run:#?}");
    }
}

#[test]
fn a_bazel_entry_serves_only_where_its_writers_host_holds() {
    let recipe = r#"[params]
n = 0
[step.a]
caches = ['bazel']
env = { N = '${{ n }}' }
run = '''url=$(grep -o 'http://[^ ]*' ~/.bazelrc)/ac/action
curl -fs $url > $out/f || { nvcc > $out/f; curl -fsT $out/f $url; }'''"#;
    let Some(mut world) = with_own_usr_local(recipe, &["curl"]) else { return };
    world.write_script("../host/usr/local/bin/nvcc", "echo 11.8 $(date +%N)");
    let first = world.realise("--remote ../remote --push").file("a", "f");
    let call = "-p n=1 --remote ../remote";
    assert_eq!(world.use_store("second").realise(call).has("a=built").file("a", "f"), first);
    world.edit("../host/usr/local/bin/nvcc", "11.8", "12.4");
    assert!(world.realise(call).has("a=built").file("a", "f").starts_with("12.4"));
}

#[test]
fn a_folder_cache_starts_empty_on_another_host_and_passes_on_what_it_was_made_with() {
    for (name, path) in [("objects", ""), ("objects", "path = '../kept'"), ("go-build", "")] {
        let recipe = format!(
            "[step.a]\ncaches = ['{name}']\nrun = '''cd /mlb/.cache/{name}
[ -e made ] || echo $(cat /usr/share/f) $RANDOM$RANDOM > made; cp made $out/f'''\n[cache.{name}]\n{path}"
        );
        let Some(world) = small(&recipe) else { return };
        world.change_host("echo 1 > usr/share/f");
        let first = world.realise("").file("a", "f");
        world.mlb("cache evict a").exits(0);
        world.change_host("touch usr/share/unused");
        assert_eq!(world.realise("").has("a=built").file("a", "f"), first);
        world.change_host("echo 2 > usr/share/f");
        assert!(world.realise("").has("a=built").file("a", "f").starts_with("2 "));
    }
}
