//! Real compilers, CMake and Python on a host whose `/usr/local` changes.

use crate::private_host::with_own_usr_local;
use crate::support::World;

const CMAKE: &str = "[source.code]\npath = 'code'\n[step.a]\nworkdir = 'code'
run = 'cmake -B /tmp/b -G Ninja && ninja -C /tmp/b && /tmp/b/a > $out/f'\n";
const PROJECT: &str = "cmake_minimum_required(VERSION 3.20)\nproject(a C)\nadd_executable(a a.c)\n";

/// Installs `libNAME.so` with its header, and enters it in the loader's cache.
fn install_library(world: &World, name: &str, value: u32) {
    world.change_host(&format!(
        "echo 'int {name}(void);' > usr/local/include/{name}.h
         echo 'int {name}(void) {{ return {value}; }}' | gcc -shared -x c -o usr/local/lib/lib{name}.so -"
    ));
    update_loader_cache(world);
}

fn update_loader_cache(world: &World) {
    world.change_host(
        "bwrap --dev-bind / / --bind usr/local /usr/local --tmpfs /var/cache /sbin/ldconfig -X -C $PWD/etc/ld.so.cache",
    );
}

#[test]
fn an_unrelated_development_package_is_a_hit_and_a_used_one_is_not() {
    let Some(world) = with_own_usr_local(CMAKE, &["cmake", "ninja", "gcc"]) else { return };
    world.write("code/CMakeLists.txt", format!("{PROJECT}target_link_libraries(a used)\n"));
    world.write(
        "code/a.c",
        "#include <stdio.h>\n#include <used.h>\nint main() { printf(\"%d\", used()); }\n",
    );
    install_library(&world, "used", 1);
    assert_eq!(world.realise("").file("a", "f"), "1");
    install_library(&world, "unrelated", 5);
    world.realise("").has("a=local");
    install_library(&world, "used", 2);
    assert_eq!(world.realise("").says("/usr/local/lib/libused.so changed").file("a", "f"), "2");
    world.change_host("echo '#include_next <stdio.h>' > usr/local/include/stdio.h");
    world.realise("--dry-run").has("a=missing").says("/usr/local/include/stdio.h appeared");
}

#[test]
fn a_library_that_only_the_loaders_cache_can_find_counts() {
    let recipe = r#"[step.a]
run = '''python3 -Ic 'import ctypes; print(ctypes.CDLL("libopt.so").opt())' > $out/f || echo none > $out/f'''"#;
    let Some(world) = with_own_usr_local(recipe, &["python3", "gcc"]) else { return };
    update_loader_cache(&world);
    assert_eq!(world.realise("").file("a", "f"), "none");
    install_library(&world, "opt", 7);
    assert_eq!(world.realise("").says("libopt.so appeared").file("a", "f"), "7");
}

#[test]
fn a_package_in_the_pythons_site_packages_counts() {
    let recipe = "[step.a]\ntools = ['/usr/bin/python3']\nrun = 'python3 -c \"import torch; print(torch.v)\" > $out/f'\n";
    let Some(world) = with_own_usr_local(recipe, &["python3"]) else { return };
    let site = world.sh("/usr/bin/python3 -c 'import site; print(site.getsitepackages()[0])'");
    let module = format!("../host{}/torch/__init__.py", site.trim());
    world.write(&module, "v = 2.4");
    assert_eq!(world.realise("").file("a", "f"), "2.4");
    world.sh(&format!("/usr/bin/python3 -m py_compile {module}"));
    world.realise("").has("a=local");
    world.write(&module, "v = 2.50");
    assert_eq!(world.realise("").says("torch/__init__.py changed").file("a", "f"), "2.5");
}

#[test]
fn pip_does_not_tie_a_step_to_all_of_etc() {
    let recipe = "[step.a]\nrun = 'python3 -m pip download --no-index nothing || true'\n";
    let Some(world) = with_own_usr_local(recipe, &["pip3", "gcc"]) else { return };
    world.realise("");
    install_library(&world, "unrelated", 1);
    world.realise("").has("a=local");
    world.mlb("explain --host").prints("pip/_vendor/distro").never_says("listed    /etc\n");
}

#[test]
fn code_for_this_processor_is_shared_only_with_like_ones() {
    let Some(world) = with_own_usr_local(CMAKE, &["cmake", "ninja", "gcc"]) else { return };
    world.write("code/a.c", "int main() {}\n");
    world.sh("sed 's/^\\(flags\\|Features\\).*/& other/' /proc/cpuinfo > ../cpuinfo");
    let on_another_processor = || {
        world.sh("bwrap --dev-bind / / --bind ../host/usr/local /usr/local --bind ../cpuinfo /proc/cpuinfo $MLB realise --dry-run 2>&1")
    };
    world.write("code/CMakeLists.txt", PROJECT);
    world.realise("");
    assert!(on_another_processor().contains("1 local"));
    // Neither the build file nor the log has the flag in one piece.
    let flags = "set(kind native)\ntarget_compile_options(a PRIVATE -mtune=${kind})\n";
    world.write("code/CMakeLists.txt", format!("{PROJECT}{flags}"));
    world.realise("").never_says("warning");
    world.realise("").has("a=local");
    let said = on_another_processor();
    assert!(said.contains("missing a (host processor changed"), "{said}");
}
