use crate::oci::{Registry, image, listing};
use crate::servers::{Web, reply};
use crate::support::{World, as_each_user, has};

fn recipe(address: &str) -> String {
    format!("default = ['base']\n[source.base]\nimage = '{address}'\n")
}

const LOWER: &str = "d kept 750 7:8
    f kept/file 640 7:8 old
    f kept/gone 644 0:0
    f emptied/old 644 0:0
    f emptied/sub/old 644 0:0
    f becomes-file/old 644 0:0
    d usr/lib 555 0:0
    l lib 777 0:0 /usr/lib
    f setuid 4755 0:0 program
    x ping 755 0:0 program
    f closed 0 0:0 secret
    c null 666 0:0";
const UPPER: &str = "f kept/.wh.gone 0 0:0
    f emptied/sub/new 644 0:0
    f emptied/.wh..wh..opq 0 0:0
    f becomes-file 644 0:0
    f lib/through-link 644 0:0
    h second-name 640 7:8 kept/file";
const MERGED: &str = "-rw-r--r-- 0/0 becomes-file
---------- 0/0 closed
drwxr-xr-x 0/0 emptied/
drwxr-xr-x 0/0 emptied/sub/
-rw-r--r-- 0/0 emptied/sub/new
drwxr-x--- 7/8 kept/
-rw-r----- 7/8 kept/file
lrwxrwxrwx 0/0 lib -> /usr/lib
crw-rw-rw- 0/0 null
-rwxr-xr-x 0/0 ping
hrw-r----- 7/8 second-name link to kept/file
-rwsr-xr-x 0/0 setuid
drwxr-xr-x 0/0 usr/
dr-xr-xr-x 0/0 usr/lib/
-rw-r--r-- 0/0 usr/lib/through-link
";

#[test]
fn layers_merge_with_all_their_metadata_and_travel_whole() {
    if !has(&["umoci", "zstd"]) {
        return;
    }
    as_each_user(&recipe("oci:../two"), |world| {
        image(world, "two", &[LOWER, UPPER]);
        let stored = world.realise("--remote ../remote --push").path("base");
        assert_eq!(world.sh(&format!("find '{}' -perm /6002 ! -type l", stored.display())), "");

        world.use_store("second").sh("rm -r ../two");
        assert_eq!(listing(world, "--remote ../remote", ""), MERGED);
        world.sh("tar --xattrs --xattrs-include='*' -tvvf ../listed.tar.zst ping | grep security.capability");
        world.mlb("cache verify").exits(0);
        world.mlb("cache gc --max-size 0 --sources").exits(0);
        assert_eq!(world.sh("ls ../second/trees"), "");
    });
}

#[test]
fn a_registry_and_a_docker_archive_give_the_tree_of_the_layout() {
    let mut world = World::new(&recipe("oci:../two:1"));
    let Some(registry) = Registry::start(&world, "") else { return };
    image(&world, "two", &[LOWER, UPPER]);
    world.sh("umoci config --image ../two:1 --config.env A=1 --config.user 7");
    let expected = world.realise("").step("base");
    assert_eq!(expected["config"].to_string(), r#"{"Env":["A=1"],"User":"7"}"#);

    registry.push(&world, "two", "team/app:docker", "--format v2s2");
    registry.push(&world, "two", "team/zstd:latest", "--dest-compress-format zstd");
    world.sh("skopeo copy -q oci:../two:1 docker-archive:../saved.tar:app:1; gzip -k ../saved.tar");
    let host = &registry.host;
    let addresses = [format!("{host}/team/app:docker"), format!("docker://{host}/team/zstd")];
    for (number, address) in addresses
        .iter()
        .map(String::as_str)
        .chain(["docker-archive:../saved.tar:app:1", "docker-archive:../saved.tar.gz"])
        .enumerate()
    {
        world.use_store(&format!("store{number}")).write("mlb.toml", recipe(address));
        assert_eq!(world.realise("").step("base")["output"], expected["output"], "{address}");
    }
    world.write("mlb.toml", recipe(&format!("{host}/team/app:absent")));
    world.mlb("realise").exits(1).says("404").says("check its name and tag");
}

#[test]
fn a_tag_is_pinned_to_this_machines_image_of_an_index() {
    let mut world = World::new("");
    let Some(registry) = Registry::start(&world, "") else { return };
    let own = world.sh("dpkg --print-architecture");
    let publish = |world: &World, version: &str, architectures: &[&str]| {
        let mut entries = Vec::new();
        for architecture in architectures {
            image(world, "one", &[&format!("f version 644 0:0 {version} {architecture}")]);
            world.sh(&format!("umoci config --image ../one:1 --architecture {architecture}"));
            registry.push(world, "one", &format!("app:{architecture}"), "--preserve-digests");
            let index: serde_json::Value = world.read("../one/index.json").parse().unwrap();
            let mut entry = index["manifests"][0].clone();
            entry["platform"] = serde_json::json!({"os": "linux", "architecture": architecture});
            entries.push(entry);
        }
        let kind = "application/vnd.oci.image.index.v1+json";
        let index =
            serde_json::json!({"schemaVersion": 2, "mediaType": kind, "manifests": entries});
        world.sh(&format!("curl -fsS --noproxy '*' -X PUT -H 'Content-Type: {kind}' -d '{index}' http://{}/v2/app/manifests/1", registry.host));
    };
    world.write("mlb.toml", recipe(&format!("{}/app:1", registry.host)));
    publish(&world, "old", &["s390x"]);
    world.mlb("realise").exits(1).says("the image is for [linux/s390x]");
    publish(&world, "old", &["s390x", own.trim()]);
    world.mlb("lock").exits(0);
    assert!(world.read("mlb.lock").contains("digest = \"sha256:"));

    publish(&world, "new", &[own.trim()]);
    assert_eq!(
        world.use_store("second").realise("--locked").file("base", "version"),
        format!("old {}", own.trim())
    );
    assert_eq!(
        world.realise("--update base").file("base", "version"),
        format!("new {}", own.trim())
    );
    drop(registry);
    world.realise("").has("base=local");
}

#[test]
fn logins_come_from_dockers_config_and_are_never_shown() {
    let mut world = World::new("");
    if !has(&["htpasswd"]) {
        return;
    }
    world.sh("htpasswd -Bbc ../passwords me hunter2-long");
    let settings = format!(
        "auth: {{htpasswd: {{realm: test, path: {}}}}}",
        world.path("../passwords").display()
    );
    let Some(registry) = Registry::start(&world, &settings) else { return };
    let host = &registry.host;
    image(&world, "one", &["f file 644 0:0 private"]);
    registry.push(&world, "one", "app:1", "--dest-creds me:hunter2-long");
    world.write("mlb.toml", recipe(&format!("{host}/app:1")));
    world.mlb("realise").exits(1).says(&format!("docker login {host}"));

    let pair = world.sh("printf me:hunter2-long | base64 -w0");
    world.write(
        "../home/.docker/config.json",
        format!(r#"{{"auths": {{"https://{host}/v1/": {{"auth": "{pair}"}}}}}}"#),
    );
    assert_eq!(world.realise("").never_says("hunter2").file("base", "file"), "private");

    world.write(
        "../home/.docker/config.json",
        format!(r#"{{"credHelpers": {{"{host}": "test"}}}}"#),
    );
    world.write_script(
        "../bin/docker-credential-test",
        &format!(
            r#"[ "$(cat)" = {host} ] && echo '{{"Username": "me", "Secret": "hunter2-long"}}'"#
        ),
    );
    let path = format!("{}:/usr/bin:/bin", world.path("../bin").display());
    world.set("PATH", path).use_store("second").realise("").has("base=built");
    world.mlb(&format!("export --to docker://{host}/copy:1")).exits(0);
    assert!(
        ["../second", "mlb.lock"]
            .iter()
            .all(|place| !world.holds_text(place, "hunter2") && !world.holds_text(place, &pair))
    );
}

#[test]
fn a_registry_that_wants_tokens_gets_them_from_its_token_server() {
    let world = World::new("");
    if !has(&["openssl"]) {
        return;
    }
    // Nothing here issues tokens, so the test signs one; the real registry checks it.
    let token = world.sh(
        r#"cd ..; openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=tokens -keyout key -out certificate 2> /dev/null
           part() { base64 -w0 | tr +/ -_ | tr -d =; }
           head='{"typ": "JWT", "alg": "RS256", "x5c": ["'$(openssl x509 -in certificate -outform DER | base64 -w0)'"]}'
           access='[{"type": "repository", "name": "app", "actions": ["pull", "push"]}]'
           claims='{"iss": "tokens", "aud": "test", "exp": '$(($(date +%s) + 3600))', "access": '$access'}'
           signed=$(printf %s "$head" | part).$(printf %s "$claims" | part)
           printf %s.%s $signed $(printf %s $signed | openssl dgst -sha256 -sign key | part)"#,
    );
    let tokens = Web::new(move |request| match request.header("authorization") {
        None if request.path.contains("push") => reply(401, "", b""),
        _ => reply(200, "", format!(r#"{{"token": "{token}"}}"#).as_bytes()),
    });
    let bundle = world.path("../certificate");
    let settings = format!(
        "auth: {{token: {{realm: '{}/token', service: test, issuer: tokens, rootcertbundle: {}}}}}",
        tokens.url,
        bundle.display()
    );
    let Some(registry) = Registry::start(&world, &settings) else { return };
    let host = &registry.host;
    image(&world, "one", &["f file 644 0:0 public"]);
    world.write("mlb.toml", recipe("oci:../one"));
    let push = format!("export --to docker://{host}/app:1");
    world.mlb(&push).exits(1).says("docker login");
    world.write(
        "../home/.docker/config.json",
        format!(r#"{{"auths": {{"{host}": {{"username": "me", "password": "pass"}}}}}}"#),
    );
    world.mlb(&push).exits(0);

    world.sh("rm -r ../home/.docker ../store");
    tokens.take_requests();
    world.write("mlb.toml", recipe(&format!("{host}/app:1")));
    assert_eq!(world.realise("").file("base", "file"), "public");
    assert_eq!(tokens.take_requests()[0].path, "/token?service=test&scope=repository%3Aapp%3Apull");
}

#[test]
fn a_damaged_or_hostile_image_is_refused_and_writes_nothing_outside() {
    if !has(&["umoci"]) {
        return;
    }
    let world = World::new(&recipe("oci:../bad"));
    let outside = world.path("../home");
    image(&world, "bad", &[&format!("l link 777 0:0 {}\nf link/file 644 0:0", outside.display())]);
    assert!(
        world
            .realise("")
            .path("base")
            .join(outside.strip_prefix("/").unwrap())
            .join("file")
            .exists()
    );
    assert_eq!(world.sh("ls -A ../home; rm mlb.lock"), "");

    for (lines, why) in
        [("f ../escape 644 0:0", "leads out of the tree"), ("l a 777 0:0 a\nf a/b 644 0:0", "loop")]
    {
        image(&world, "bad", &[lines]);
        world.mlb("realise").exits(1).says(why);
    }
    image(&world, "bad", &["f big 644 0:0 </usr/bin/tar"]);
    world.sh("truncate -s -100 $(ls -S ../bad/blobs/sha256/* | head -1)");
    world.mlb("realise").exits(1).says("the image is damaged");
    world.write("mlb.toml", recipe("Not An Image"));
    world.mlb("realise").exits(2).says("mlb.toml:3");
}
