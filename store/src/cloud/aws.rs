//! S3 and compatible servers, with credentials from where the AWS tools look for them.

use std::collections::BTreeMap;
use std::sync::Arc;

use object_store::aws::{AmazonS3Builder, AwsCredential};
use object_store::{CredentialProvider, ObjectStore, StaticCredentialProvider};
use parking_lot::Mutex;
use serde::Deserialize;

use super::{Client, INSTANCE_CREDENTIALS, Variables, checked_endpoint, failed, no_retries};
use crate::{Error, Result, fsutil, read_text};

/// Credentials are renewed this many seconds before they expire.
const MARGIN: i64 = 300;
/// Variables that `object_store` understands as they are.
const PASSED_ON: [&str; 10] = [
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_ROLE_ARN",
    "AWS_ROLE_SESSION_NAME",
    "AWS_ENDPOINT_URL_STS",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_VIRTUAL_HOSTED_STYLE_REQUEST",
    "AWS_REQUEST_PAYER",
    "AWS_SERVER_SIDE_ENCRYPTION",
];

pub(super) fn open(
    bucket: &str,
    variables: &Variables,
    client: Client,
) -> Result<(Arc<dyn ObjectStore>, String)> {
    let profile = Profile::read(variables);
    let setting = |names: &[&str], key| {
        names.iter().find_map(|name| variables.get(name)).or(profile.get(key))
    };
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(bucket)
        .with_retry(no_retries())
        .with_http_connector(client);
    if let Some(region) = setting(&["AWS_REGION", "AWS_DEFAULT_REGION"], "region") {
        builder = builder.with_region(region.trim());
    }
    if let Some(endpoint) = setting(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url") {
        builder = builder.with_endpoint(checked_endpoint(endpoint)?);
    }
    for name in PASSED_ON {
        if let Some(value) = variables.get(name) {
            builder =
                builder.with_config(name.to_ascii_lowercase().parse().map_err(failed)?, value);
        }
    }

    let fixed = |credential| Arc::new(StaticCredentialProvider::new(credential));
    let has_web_identity =
        variables.get("AWS_WEB_IDENTITY_TOKEN_FILE").and(variables.get("AWS_ROLE_ARN")).is_some();
    let mut if_denied =
        "check that your AWS credentials are current and may use this bucket".to_owned();
    builder = if let Some(credential) = keys(|key| variables.get(&key.to_ascii_uppercase())) {
        builder.with_credentials(fixed(credential))
    } else if has_web_identity {
        builder
    } else if profile.gives_credentials() {
        builder.with_credentials(Arc::new(ProfileCredentials {
            variables: variables.clone(),
            from_process: Arc::default(),
        }))
    } else if profile.name != "default" && profile.settings.is_empty() {
        let name = profile.name;
        return Err(Error::Cloud(format!("there is no AWS profile {name:?}; correct AWS_PROFILE")));
    } else if variables.allows_instance_credentials() {
        builder
    } else {
        if_denied = format!(
            "no credentials were found: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, \
             or set {INSTANCE_CREDENTIALS}=1 to use this machine's or container's role"
        );
        let nobody =
            AwsCredential { key_id: String::new(), secret_key: String::new(), token: None };
        builder.with_credentials(fixed(nobody)).with_skip_signature(true)
    };
    Ok((Arc::new(builder.build().map_err(failed)?), if_denied))
}

fn keys<'a>(get: impl Fn(&str) -> Option<&'a str>) -> Option<AwsCredential> {
    // A line break pasted with a secret would make an invalid header.
    let get = |key| get(key).map(|value| value.split_whitespace().collect::<String>());
    Some(AwsCredential {
        key_id: get("aws_access_key_id")?,
        secret_key: get("aws_secret_access_key")?,
        token: get("aws_session_token"),
    })
}

struct Profile {
    name: String,
    settings: BTreeMap<String, String>,
}

impl Profile {
    fn read(variables: &Variables) -> Self {
        let name = variables.get("AWS_PROFILE").unwrap_or("default").to_owned();
        let mut settings = BTreeMap::new();
        // The credentials file wins, so it comes last.
        for file in [
            variables.file("AWS_CONFIG_FILE", ".aws/config"),
            variables.file("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials"),
        ] {
            let text = file.and_then(|file| read_text(&file, u64::MAX).ok()).unwrap_or_default();
            let mut is_ours = false;
            for line in text.lines().map(str::trim) {
                if let Some((header, _)) =
                    line.strip_prefix('[').and_then(|line| line.split_once(']'))
                {
                    is_ours = header.trim().trim_start_matches("profile ").trim() == name;
                } else if let (true, Some((key, value))) = (is_ours, line.split_once('=')) {
                    settings.insert(key.trim().to_ascii_lowercase(), value.trim().to_owned());
                }
            }
        }
        Self { name, settings }
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.settings.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn gives_credentials(&self) -> bool {
        self.get("aws_access_key_id").is_some() || self.process().is_some()
    }

    /// The command that prints credentials. For single sign-on and roles, that is the AWS CLI.
    fn process(&self) -> Option<&str> {
        let needs_cli =
            ["role_arn", "sso_session", "sso_start_url"].iter().any(|key| self.get(key).is_some());
        needs_cli
            .then_some("aws configure export-credentials --format process")
            .or(self.get("credential_process"))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ProcessAnswer {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<String>,
}

/// Credentials, and the time at which to ask for new ones.
type Expiring = (Arc<AwsCredential>, i64);

/// Reads the profile for every request, so that credentials renewed during a long build are used.
#[derive(Clone)]
struct ProfileCredentials {
    variables: Variables,
    from_process: Arc<Mutex<Option<Expiring>>>,
}

impl std::fmt::Debug for ProfileCredentials {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("ProfileCredentials")
    }
}

/// Why a profile gave no credentials. It quotes no output of the process, which may hold a secret.
#[derive(Debug, thiserror::Error)]
enum ProfileError {
    #[error("the AWS profile {0:?} has no keys")]
    NoKeys(String),
    #[error(
        "the credential process of the AWS profile {profile:?} {how}; run it by hand to see why"
    )]
    Process { profile: String, how: String },
}

impl ProfileCredentials {
    fn current(&self) -> Result<Arc<AwsCredential>, ProfileError> {
        let profile = Profile::read(&self.variables);
        let Some(process) = profile.process() else {
            let keys = keys(|key| profile.get(key)).map(Arc::new);
            return keys.ok_or(ProfileError::NoKeys(profile.name));
        };
        let mut cached = self.from_process.lock();
        let now = fsutil::now_seconds();
        if let Some((credential, _)) = cached.as_ref().filter(|(_, until)| now < *until) {
            return Ok(credential.clone());
        }
        let _span = tracing::debug_span!("credential_process", profile = profile.name).entered();
        let failed = |how| ProfileError::Process { profile: profile.name.clone(), how };
        let output = self.variables.command("/bin/sh").args(["-c", process]).output();
        let output = output.map_err(|error| failed(error.to_string()))?;
        if !output.status.success() {
            return Err(failed(format!("ended with {}", output.status)));
        }
        let answer: ProcessAnswer = serde_json::from_slice(&output.stdout)
            .map_err(|_| failed("printed no credentials".into()))?;
        let expiry =
            answer.expiration.and_then(|time| chrono::DateTime::parse_from_rfc3339(&time).ok());
        let ProcessAnswer { access_key_id: key_id, secret_access_key: secret_key, .. } = answer;
        let credential =
            Arc::new(AwsCredential { key_id, secret_key, token: answer.session_token });
        let until = expiry.map_or(i64::MAX, |expiry| (expiry.timestamp() - MARGIN).max(now + 1));
        *cached = Some((credential.clone(), until));
        Ok(credential)
    }
}

#[async_trait::async_trait]
impl CredentialProvider for ProfileCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        // This runs off the async threads, so that a hanging process cannot stop the request's
        // timer.
        let this = self.clone();
        tokio::task::spawn_blocking(move || this.current()).await?.map_err(|why| {
            object_store::Error::Unauthenticated { path: String::new(), source: why.into() }
        })
    }
}
