use std::net::TcpStream;

use crate::servers::{Daemon, KEY, Minio, SECRET, Web, free_port, reply};
use crate::support::{World, as_each_user, eventually, has};

fn source(world: &World, url: &str, keys: &str) {
    world.write("mlb.toml", format!("default = ['s']\n[source.s]\nurl = {url:?}\n{keys}\n"));
}

fn sha256(world: &World, file: &str) -> String {
    world.sh(&format!("sha256sum < {file}"))[..64].into()
}

/// Nothing of a failed fetch is kept.
fn assert_untouched(world: &World) {
    assert_eq!(
        world
            .sh("ls -A; find ../store -mindepth 2 -not -path '*/index/*' -not -path '*/journal/*'"),
        "mlb.toml\n"
    );
}

#[test]
fn every_kind_of_archive_gives_the_same_tree() {
    if !has(&["xz", "bzip2", "zstd", "zip"]) {
        return;
    }
    as_each_user("", |world| {
        world.sh("mkdir -p ../www ../in/top/{closed,empty}; cd ../in; echo a > top/closed/名前; echo 'echo' > top/run; chmod 700 top/run
                  ln top/run top/hard; ln -s closed top/link; chmod 555 top/closed
                  for kind in tar tar.gz tar.zst tar.xz tar.bz2; do tar -caf ../www/a.$kind top; done
                  tar --format=pax -cf ../www/a.pax top; zip -qry ../www/a.whl top; chmod 755 top/closed");
        let web = Web::of_folder(world.path("../www"));
        let trees = ["tar", "tar.gz", "tar.zst", "tar.xz", "tar.bz2", "pax", "whl"].map(|kind| {
            source(world, &format!("{}/a.{kind}", web.url), "unpack = true\nstrip = 1");
            let run = world.realise("").has("s=built");
            assert_eq!(run.names("s"), "closed/ closed/名前 empty/ hard link run");
            run.path("s")
        });
        assert!(trees.iter().all(|tree| *tree == trees[0]));
        world.sh(&format!("{}/hard", trees[0].display()));
    });
}

#[test]
fn a_bad_archive_is_refused_and_leaves_nothing() {
    if !has(&["python3", "zip"]) {
        return;
    }
    let world = World::new("");
    world.write(
        "../make.py",
        r#"
import io, tarfile, zipfile
def tar(name, *entries):
    with tarfile.open(name, "w", format=tarfile.GNU_FORMAT) as archive:
        for path, kind, link in entries:
            entry = tarfile.TarInfo(path)
            entry.type, entry.linkname = kind, link
            archive.addfile(entry, io.BytesIO())
tar("up", ("../escaped", tarfile.REGTYPE, ""))
tar("through", ("link", tarfile.SYMTYPE, ".."), ("link/escaped", tarfile.REGTYPE, ""))
tar("hard", ("copy", tarfile.LNKTYPE, "/etc/passwd"))
tar("long", ("a" * 2_000_000, tarfile.REGTYPE, ""))
huge = tarfile.TarInfo("huge")
huge.size = 1 << 40
open("huge", "wb").write(huge.tobuf(tarfile.GNU_FORMAT))
with zipfile.ZipFile("zipup", "w") as archive:
    archive.writestr("a/../../escaped", "")
"#,
    );
    world.sh("mkdir ../www; cd ../www; python3 ../make.py; seq 9999 > a; echo b > b; echo '<html>' > page
              tar -cf whole b a; head -c 1024 whole > boundary; gzip < whole | head -c -6 > gz; zip -q z.zip a; head -c 3000 z.zip > zip");
    for (name, words) in [
        ("up", "leads out of the tree"),
        ("zipup", "leads out of the tree"),
        ("through", "through a symlink"),
        ("hard", "not in the tree"),
        ("long", "1 MiB of headers"),
        ("huge", "256 GiB"),
        ("boundary", "cut short"),
        ("gz", "cannot unpack"),
        ("zip", "cannot unpack"),
        ("page", "no archive"),
    ] {
        source(
            &world,
            &format!("file://{}/{name}", world.path("../www").display()),
            "unpack = true",
        );
        world.mlb("realise").exits(1).says("`s` failed").says(words);
        assert_untouched(&world);
    }
    assert_eq!(world.sh("find .. -name escaped"), "");
}

#[test]
fn the_published_bytes_are_pinned_whatever_the_content_encoding() {
    let world = World::new("");
    world.sh("tar -czf '../a b.tar.gz' mlb.toml");
    let bytes = std::fs::read(world.path("../a b.tar.gz")).unwrap();
    let web = Web::new(move |_| reply(200, "Content-Encoding: gzip\r\n", &bytes));
    source(&world, &format!("{}/a%20b.tar.gz?download=1", web.url), "executable = true");
    let run = world.realise("");
    assert_eq!(run.names("s"), "a b.tar.gz");
    assert!(world.read("mlb.lock").contains(&sha256(&world, "'../a b.tar.gz'")));
    world.sh(&format!("test -x '{}/a b.tar.gz'", run.path("s").display()));
}

#[test]
fn a_wrong_digest_or_a_404_names_source_cause_and_remedy() {
    let world = World::new("");
    world.write("../www/f", "bytes");
    let web = Web::of_folder(world.path("../www"));
    source(&world, &format!("{}/f", web.url), &format!("sha256 = '{}'", "0".repeat(64)));
    world
        .mlb("realise")
        .exits(1)
        .says("`s` failed")
        .says(&sha256(&world, "../www/f"))
        .says(&"0".repeat(64));
    source(&world, &format!("{}/gone", web.url), "");
    world.mlb("realise").exits(1).says("`s` failed").says("404").says("correct the address");
    assert_eq!(web.take_requests().len(), 2);
    assert_untouched(&world);
}

#[test]
fn a_download_survives_errors_stalls_and_cuts_and_resumes() {
    let body: Vec<u8> = (0..200_000_u32).flat_map(u32::to_le_bytes).collect();
    let served = body.clone();
    let web = Web::new(move |request| match request.number {
        0 => reply(503, "", b""),
        1 => Vec::new(),
        2 => reply(200, "ETag: \"v1\"\r\n", &served)[..300_000].to_vec(),
        _ => {
            let start: usize = request.header("range").unwrap()["bytes=".len()..]
                .trim_end_matches('-')
                .parse()
                .unwrap();
            reply(
                206,
                &format!("ETag: \"v1\"\r\nContent-Range: bytes {start}-799999/800000\r\n"),
                &served[start..],
            )
        }
    });
    let mut world = World::new("");
    source(&world, &format!("{}/f", web.url), "");
    let run = world.set("MLB_STALL_TIMEOUT", "2").realise("");
    assert!(std::fs::read(run.path("s").join("f")).unwrap() == body);
    assert_eq!(run.transfer("bytes_down"), 800_000);
    assert_eq!(web.take_requests().last().unwrap().header("if-range"), Some("\"v1\""));
}

#[test]
fn only_the_whole_rest_of_the_same_version_continues_a_download() {
    for (tag, range, rest) in [("new", "4-7/8", "NEWS"), ("old", "4-5/8", "ol")] {
        let web = Web::new(move |request| match request.number {
            0 => {
                reply(200, "ETag: \"old\"\r\n", b"old.old.").strip_suffix(b"old.").unwrap().to_vec()
            }
            1 => reply(
                206,
                &format!("ETag: \"{tag}\"\r\nContent-Range: bytes {range}\r\n"),
                rest.as_bytes(),
            ),
            _ => reply(200, "", b"whole"),
        });
        let world = World::new("");
        source(&world, &format!("{}/f", web.url), "");
        assert_eq!(world.realise("").file("s", "f"), "whole");
    }
}

#[test]
fn the_first_mirror_with_the_right_bytes_serves() {
    let world = World::new("");
    world.write("../www/wrong/f", "wrong");
    world.write("../www/right/f", "right");
    let web = Web::of_folder(world.path("../www"));
    let mirrors = [
        format!("http://127.0.0.1:{}", free_port()),
        format!("{}/gone", web.url),
        format!("{}/wrong", web.url),
        format!("{}/right", web.url),
    ];
    let digest = sha256(&world, "../www/right/f");
    world.write(
        "mlb.toml",
        format!(
            "[source.s]\nurl = {:?}\nsha256 = '{digest}'\n",
            mirrors.map(|mirror| mirror + "/f")
        ),
    );
    assert_eq!(world.realise("s").file("s", "f"), "right");

    // A new URL under the old digest is checked, and not taken on trust.
    source(&world, &format!("{}/wrong/f", web.url), &format!("sha256 = '{digest}'"));
    world.mlb("realise").exits(1).says(&digest);
}

#[test]
fn credentials_reach_their_own_host_and_nothing_else() {
    let elsewhere = Web::new(|request| {
        reply(200, "", request.header("authorization").unwrap_or("anonymous").as_bytes())
    });
    let target = elsewhere.url.clone();
    let web = Web::new(move |request| match request.header("authorization") {
        // me:hunter2
        Some("Basic bWU6aHVudGVyMg==") if request.path.starts_with("/f") => {
            reply(302, &format!("Location: {target}/f\r\n"), b"")
        }
        _ => reply(401, "", b""),
    });
    let with_login = web.url.replace("://", "://me:hunter2@");
    let world = World::new("[params]\nurl = {}\n[source.s]\nurl = '${{ url }}'\n");
    let run =
        world.realise(&format!("s -p url={with_login}/f?token=hunter2")).never_says("hunter2");
    assert_eq!(run.file("s", "f"), "anonymous");
    world
        .mlb(&format!("realise s --json -p url={with_login}/denied?token=hunter2"))
        .exits(1)
        .says("401")
        .never_says("hunter2");
    world.write(
        "mlb.toml",
        format!(
            "[params]\nword = {{}}\n[source.s]\nurl = '{}/f'\n",
            with_login.replace("hunter2", "${{ word }}")
        ),
    );
    world.realise("s -p word=hunter2").never_says("hunter2");
    source(&world, &format!("{with_login}/f"), "strip = 1");
    world.mlb("realise --json").exits(2).never_says("hunter2");
    world.sh("rm mlb.toml");
    assert!(!world.holds_text("..", "hunter2"));

    source(&world, &format!("{}/from-netrc", web.url), "");
    world.mlb("realise").exits(1).says(".netrc");
    world.write("../home/.netrc", "machine 127.0.0.1 login me password hunter2\n");
    world.realise("");
}

#[test]
fn proxy_variables_are_followed() {
    let (proxy, web) =
        (Web::new(|_| reply(200, "", b"proxied")), Web::new(|_| reply(200, "", b"direct")));
    let mut world = World::new("");
    source(&world, &format!("{}/f", web.url), "lock = false");
    assert_eq!(world.set("http_proxy", &proxy.url).realise("").file("s", "f"), "proxied");
    assert_eq!(world.set("no_proxy", "example.org,127.0.0.1").realise("").file("s", "f"), "direct");
}

#[test]
fn https_trusts_the_named_certificates_only() {
    if !has(&["openssl"]) {
        return;
    }
    let mut world = World::new("");
    world.write("../www/f", "secure");
    world.sh(
        "cd ..; new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes'
              $new -subj /CN=ca -keyout ca.key -out ca.pem
              $new -subj /CN=server -CA ca.pem -CAkey ca.key -keyout server.key -out server.pem \
                   -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    );
    let address = format!("127.0.0.1:{}", free_port());
    let mut server = world.command("openssl");
    server.args([
        "s_server",
        "-quiet",
        "-WWW",
        "-cert",
        "../server.pem",
        "-key",
        "../server.key",
        "-accept",
        &address,
    ]);
    let _server = Daemon(server.current_dir(world.path("../www")).spawn().unwrap());
    eventually(|| TcpStream::connect(&address).ok());
    source(&world, &format!("https://{address}/f"), "");
    world.mlb("realise").exits(1).says("SSL_CERT_FILE");
    let bundle = world.path("../ca.pem");
    assert_eq!(world.set("SSL_CERT_FILE", bundle).realise("").file("s", "f"), "secure");
}

#[test]
fn sources_download_side_by_side() {
    let all_three = std::sync::Barrier::new(3);
    let web = Web::new(move |_| {
        all_three.wait();
        reply(404, "", b"")
    });
    let recipe: String = ["a", "b", "c"]
        .map(|name| format!("[source.{name}]\nurl = '{}/{name}'\n", web.url))
        .concat();
    let run = World::new(&recipe).mlb("lock").exits(1);
    assert_eq!(run.stderr.matches("404").count(), 3, "{}", run.stderr);
}

#[test]
fn buckets_are_read_anonymously_or_with_credentials() {
    let mut world = World::new("");
    let Some(minio) = Minio::start(&world) else { return };
    world.write("../a+b.whl", "wheel");
    minio.make_bucket(&world, "public", &["s3:GetObject"]);
    minio.make_bucket(&world, "private", &[]);
    for bucket in ["public", "private"] {
        minio.curl(&world, "-T ../a+b.whl", &format!("{bucket}/a%2Bb.whl"));
    }
    world
        .set("AWS_ENDPOINT_URL", &minio.url)
        .set("STORAGE_EMULATOR_HOST", &minio.url["http://".len()..]);
    for url in ["s3://public/a+b.whl", "gs://public/a+b.whl"] {
        source(&world, url, "");
        assert_eq!(world.realise("").file("s", "a+b.whl"), "wheel");
    }
    for (url, words) in [
        ("gs://public/gone", "404"),
        ("gs://private/a+b.whl", "MLB_INSTANCE_CREDENTIALS"),
        ("s3://private/a+b.whl", "MLB_INSTANCE_CREDENTIALS"),
    ] {
        source(&world, url, "");
        world.mlb("realise").exits(1).says(words);
    }
    world.set("AWS_ACCESS_KEY_ID", KEY).set("AWS_SECRET_ACCESS_KEY", SECRET);
    assert_eq!(world.realise("").file("s", "a+b.whl"), "wheel");
}

#[test]
fn only_a_token_that_is_passed_in_may_change_without_a_new_download() {
    let web = Web::new(|request| reply(200, "", request.path.as_bytes()));
    let world = World::new("");
    let fetched = |address: &str, flags: &str| {
        let params = "t = 'train'\nsplit = { default = 'a', choices = ['a', 'b'] }\napi_key = ''";
        world.write(
            "mlb.toml",
            format!(
                "[params]\n{params}\n[source.s]\nurl = '{}/{address}'\nfilename = 'f'\n",
                web.url
            ),
        );
        world.realise(&format!("s {flags}")).file("s", "f")
    };
    assert_eq!(fetched("f?token=train", ""), "/f?token=train");
    assert_eq!(fetched("f?token=test", ""), "/f?token=test");
    assert_eq!(fetched("f?sig=${{ split }}", "-p split=a"), "/f?sig=a");
    assert_eq!(fetched("f?sig=${{ split }}", "-p split=b"), "/f?sig=b");
    assert_eq!(fetched("g?token=${{ t }}", "-p t=first"), "/g?token=first");
    assert_eq!(fetched("g?token=${{ t }}", "-p t=second --locked"), "/g?token=first");
    for key in ["Xk29-plum-ladder", "Xk30-plum-ladder"] {
        assert_eq!(fetched("${{ api_key }}/f", &format!("-p api_key={key}")), format!("/{key}/f"));
    }
    for secret in ["plum", "train", "first"] {
        assert!(
            !world.holds_text("mlb.lock", secret) && !world.holds_text("../store/results", secret)
        );
    }
}
