//! Google Cloud Storage.

use std::sync::Arc;

use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::{ObjectStore, StaticCredentialProvider};

use super::{Client, INSTANCE_CREDENTIALS, Variables, checked_endpoint, failed, no_retries};
use crate::Result;

const DEFAULT_CREDENTIALS: &str = "application_default_credentials.json";

pub(super) fn file_of_gcloud(variables: &Variables) -> Option<std::path::PathBuf> {
    Some(variables.file("CLOUDSDK_CONFIG", ".config/gcloud")?.join(DEFAULT_CREDENTIALS))
}

pub(super) fn open(
    bucket: &str,
    variables: &Variables,
    client: Client,
) -> Result<(Arc<dyn ObjectStore>, String)> {
    let mut builder = GoogleCloudStorageBuilder::new()
        .with_bucket_name(bucket)
        .with_retry(no_retries())
        .with_http_connector(client);
    let emulator = variables.get("STORAGE_EMULATOR_HOST");
    if let Some(host) = emulator {
        let scheme = if host.contains("://") { "" } else { "http://" };
        builder = builder.with_base_url(&checked_endpoint(&format!("{scheme}{host}"))?);
    }
    // As in Google's own libraries, an emulator is not sent the user's gcloud credentials.
    let of_gcloud = file_of_gcloud(variables).filter(|file| emulator.is_none() && file.exists());
    let file = variables.get("GOOGLE_APPLICATION_CREDENTIALS").map(Into::into).or(of_gcloud);
    let bearer = |token: &str| {
        Arc::new(StaticCredentialProvider::new(GcpCredential { bearer: token.trim().into() }))
    };

    let mut if_denied = "check that your Google account may use this bucket".to_owned();
    builder = if let Some(token) = variables.get("GOOGLE_OAUTH_ACCESS_TOKEN") {
        builder.with_credentials(bearer(token))
    } else if let Some(key) = variables.get("GOOGLE_SERVICE_ACCOUNT_KEY") {
        builder.with_service_account_key(key)
    } else if let Some(file) = file {
        builder.with_application_credentials(file.to_string_lossy())
    } else if variables.allows_instance_credentials() {
        builder
    } else {
        if_denied = format!(
            "no credentials were found: run `gcloud auth application-default login`, set \
             GOOGLE_APPLICATION_CREDENTIALS, or set {INSTANCE_CREDENTIALS}=1 to use this machine's service account"
        );
        builder.with_credentials(bearer("")).with_skip_signature(true)
    };
    Ok((Arc::new(builder.build().map_err(failed)?), if_denied))
}
