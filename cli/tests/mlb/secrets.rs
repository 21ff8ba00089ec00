//! What counts as a secret, and where it must not turn up.

use crate::oci::busybox;
use crate::support::{Run, World, has};

const PASSWORD: &str = "Xk29-plum-ladder";
const PUSH: &str = "--push --remote ../remote --json --report ../report.html";

/// Logs on a remote are compressed.
#[track_caller]
fn assert_nowhere(world: &World, run: Run, secret: &str) -> Run {
    world.sh("mkdir -p ../remote; find ../remote -name '*.zst' -exec zstd -dqc {} + > ../logs");
    for place in ["../store", "../remote", "../logs", "../report.html", "mlb.lock"] {
        assert!(
            !world.path(place).exists() || !world.holds_text(place, secret),
            "{place} holds it"
        );
    }
    run.never_says(secret)
}

fn token() -> String {
    format!("hf_{}", "QzXwKpLmNbVcRtYuH".repeat(2))
}

#[test]
fn one_password_from_a_secret_file_is_masked_and_refused() {
    if !has(&["zstd"]) {
        return;
    }
    for (file, text) in [
        ("~/.netrc", format!("machine example.org login deploy-robot password {PASSWORD}\n")),
        ("prod.env", format!("REGION=us-east-1\r\nexport DB_PASSWORD=\"{PASSWORD}\"\r\n")),
    ] {
        let world = World::new(&format!(
            "[params]\nthen = ''\n[source.code]\npath = '.'\n[step.a]\nextends = 'code'\nsecrets = ['{file}']\nenv = {{ THEN = '${{{{ then }}}}' }}\n\
             run = '''p=$(cat $(find /run/secrets -type f) | grep -o 'Xk[-a-z0-9]*'); echo \"got $p\"\n\
             echo example.org deploy-robot us-east-1 > public; [ -z $THEN ] || echo $p > leak'''\n"
        ));
        world.write(&file.replace('~', "../home"), text);
        let built = world.mlb(&format!("realise {PUSH}")).exits(0);
        assert_eq!(assert_nowhere(&world, built, PASSWORD).names("a"), "public");
        assert_eq!(world.mlb("log a").stdout, "got ***\n");
        let refused = world.mlb(&format!("realise -p then=1 {PUSH}")).exits(1);
        assert_nowhere(
            &world,
            refused.says("leak cannot be stored: it holds the secret"),
            PASSWORD,
        );
    }
}

#[test]
fn params_and_variables_are_secrets_by_their_name_or_their_shape() {
    if !has(&["zstd"]) {
        return;
    }
    let url = format!("https://robot:{PASSWORD}@example.org/simple");
    for (name, value, secret) in
        [("hf_token", PASSWORD, PASSWORD), ("login", &token(), &token()), ("index", &url, PASSWORD)]
    {
        let mut world = World::new(&format!(
            "[params]\n{name} = {{}}\nheader = 'Bearer ${{{{ {name} }}}}'\n\
             [step.a]\nenv = {{ H = '${{{{ header }}}}' }}\nrun = 'echo $H; echo ${{#H}} > $out/f'\n\
             [step.b]\npass_env = ['{name}']\nrun = 'echo ${name}'\n\
             [step.leak]\npass_env = ['{name}']\nrun = 'echo ${name} > $out/f'\n"
        ));
        world.set(name, value);
        let run = |call: &str, value: &str| world.mlb(&format!("{call} -p {name}={value}"));
        let first = run(&format!("realise a b {PUSH}"), value).exits(0);
        let first = assert_nowhere(&world, first, secret);
        assert_nowhere(&world, run(&format!("realise leak {PUSH}"), value).exits(1), secret);

        // It may shape the output, so another value is another key.
        let other = value.replace(secret, &format!("{secret}x"));
        run("explain a --json", &other).exits(0).prints("env H").never_says(secret);
        let second = run(&format!("realise a {PUSH}"), &other).exits(0).has("a=built");
        assert_ne!(assert_nowhere(&world, second, secret).file("a", "f"), first.file("a", "f"));
    }
}

#[test]
fn a_param_is_a_secret_once_it_is_given_to_one() {
    if !has(&["zstd"]) {
        return;
    }
    for step in [
        "env.PASSWORD = '${{ db }}'",
        "env.API_TOKEN = 'v${{ python }}:${{ db }}'",
        "pass_env = ['PASSWORD=${{ db }}']",
        "secrets = ['LOGIN=${{ db }}']",
        "env.Y = '${{ secret }}'",
        "use = 't'\nwith.password = '${{ db }}'",
    ] {
        let world = World::new(&format!(
            "[params]\ndb = {{}}\npython = '3.12'\nsecret = '${{{{ db }}}}'\n\
             [template.t]\nparams.password = {{}}\nenv.Y = '${{{{ password }}}}'\n\
             [step.a]\nrun = 'true'\n{step}\n\
             [step.b]\nextends = 'a'\nenv.V = '${{{{ python }}}}'\nrun = 'true'\n"
        ));
        for value in [PASSWORD.into(), format!("{PASSWORD}2")] {
            let run = world.mlb(&format!("realise b -p db={value} {PUSH}")).exits(0);
            assert_eq!(assert_nowhere(&world, run, PASSWORD).step("b")["params"]["python"], "3.12");
        }
    }
}

#[test]
fn a_mistake_quotes_no_secret() {
    let world = World::new("[params]\napi_key = { choices = ['a'] }\n[step.a]\nrun = ''\n");
    for call in ["realise --json -p", "realise --json --typo", "realise --json"] {
        world.mlb(&format!("{call} api_key={PASSWORD}")).exits(2).never_says(PASSWORD);
    }
}

#[test]
fn an_arg_is_a_secret_by_the_same_rule() {
    let world = World::new("");
    if !has(&["zstd"]) || !busybox(&world) {
        return;
    }
    let build = |last: &str| {
        world.write(
            "Dockerfile",
            format!("FROM oci:../base\nARG GH_PAT\nRUN echo $GH_PAT\n{last}\n"),
        );
        let run = world.mlb(&format!("realise -f Dockerfile -p GH_PAT={PASSWORD} {PUSH}"));
        assert_nowhere(&world, run, PASSWORD)
    };
    build("ENV GPG_KEY=A035C8C19219BA821ECEA86B64E628F8D684696D").exits(0);
    for leak in
        ["RUN echo $GH_PAT > /f", "ENV T=$GH_PAT", "LABEL t=$GH_PAT", "COPY <<END /f\n$GH_PAT\nEND"]
    {
        build(leak).exits(1).says("the secret GH_PAT");
    }
}

#[test]
fn tokens_in_mirror_settings_are_secrets_and_ordinary_words_are_not() {
    if !has(&["zstd"]) {
        return;
    }
    let mut world = World::new(
        "[step.print]\nnetwork = true\nsecrets = ['AWS_TOKEN=us-east-1', 'PASSWORD=postgres']\n\
         run = 'env; echo oauth2accesstoken us-east-1 postgres > $out/words'\n\
         [step.write]\nnetwork = true\nrun = 'env > $out/f'\n",
    );
    world.set("PIP_EXTRA_INDEX_URL", "https://oauth2accesstoken@example.org/simple");
    for address in [
        format!("https://example.org/t/{PASSWORD}/main"),
        format!("https://example.org/simple?token={PASSWORD}"),
        format!("https://oauth2accesstoken:{PASSWORD}@example.org/simple"),
    ] {
        world.set("CONDA_CHANNEL_ALIAS", address);
        assert_nowhere(
            &world,
            world.mlb(&format!("realise print --rebuild {PUSH}")).exits(0),
            PASSWORD,
        );
        assert_nowhere(&world, world.mlb(&format!("realise write {PUSH}")).exits(1), PASSWORD);
    }
}

#[test]
fn a_secret_is_found_in_an_archive_and_in_base64() {
    if !has(&["zip", "xz"]) {
        return;
    }
    for hide in [
        "zip -q $out/app.whl f",
        "tar czf $out/app.tgz f",
        "xz f; zip -q $out/a.conda f.xz",
        "base64 -w0 f > $out/f",
    ] {
        let script = format!("seq 999 > f; echo $T >> f; seq 999 >> f; {hide}");
        let mut world = World::new(&format!("[step.a]\nsecrets = ['T']\nrun = '{script}'\n"));
        world.set("T", PASSWORD).mlb("realise").exits(1).says("it holds the secret T");
    }
}

#[test]
fn a_weak_password_is_refused_and_an_ordinary_value_is_not() {
    let mut world = World::new(
        "[params]\ns3_key = 'a'\n[step.leak]\nsecrets = ['PW']\nrun = 'echo $PW > $out/f'\n\
         [step.a]\nenv = { K = '${{ s3_key }}', OPT_PASS = 'instcombine', U = 'https://example.org/t/tensorflow-gpu/x.whl' }\n\
         run = 'echo $K $OPT_PASS $U > $out/f'\n",
    );
    world.set("PW", "hunter2").mlb("realise leak").exits(1).says("it holds the secret PW");
    world.realise("a --matrix s3_key=ground_truth,models/bert-base.bin -o o");
    assert!(world.read("o/a-s3_key=ground_truth/f").starts_with("ground_truth instcombine"));
}

#[test]
fn a_matrix_for_ci_holds_no_secret() {
    let world = World::new(
        "[params]\nhf_token = {}\n[step.a]\nenv = { T = '${{ hf_token }}' }\nrun = ''\n",
    );
    let run = world.mlb(&format!("matrix --matrix hf_token={PASSWORD}"));
    run.exits(2).says("the secret hf_token").never_says(PASSWORD);
}
