//! Deciding which servers to trust.
//!
//! rustls follows the rules of the public web. curl also takes what people make for their own servers
//! with `openssl`: a certificate that is itself in the bundle, is marked as a CA, has version 1, or
//! has only a common name. Those are taken here too, if they are trusted or come straight from a
//! trusted CA.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, OtherError, RootCertStore,
    SignatureScheme,
};

use super::certificate::Certificate;
use crate::cloud::variables::Variables;
use crate::{Error, Result, some_paths};

/// Where distributions keep their CA certificates.
const SYSTEM_BUNDLES: [&str; 5] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const SYSTEM_FOLDER: &str = "/etc/ssl/certs";

/// What a user's tool has been told about TLS, beyond the variables that curl reads.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tls {
    /// Files or folders of further certificates to trust.
    pub authorities: Vec<PathBuf>,
    /// Files that together hold the client's own certificate and key.
    pub identity: Vec<PathBuf>,
    pub trusts_any: bool,
}

impl Tls {
    /// The file of certificates that mlb trusts by default, for a tool that would use a list of its own.
    pub fn default_bundle(variables: &Variables) -> Option<PathBuf> {
        let named = Places::of(variables, &[]).bundles;
        named.into_iter().chain(SYSTEM_BUNDLES.map(PathBuf::from)).find(|bundle| bundle.is_file())
    }

    pub(super) fn config(&self, variables: &Variables) -> Result<ClientConfig> {
        // ring lacks post-quantum key exchange, but builds far faster than the alternative.
        #[allow(deprecated)]
        let provider = crypto::ring::default_provider();
        let verifier = Verifier {
            places: Places::of(variables, &self.authorities),
            trusted: OnceLock::new(),
            trusts_any: self.trusts_any,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::Cloud(error.to_string()))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = if self.identity.is_empty() {
            builder.with_no_client_auth()
        } else {
            let files: std::io::Result<Vec<_>> = self.identity.iter().map(fs_err::read).collect();
            let pem = files?.join(&b'\n');
            let chain = CertificateDer::pem_slice_iter(&pem).flatten().collect();
            let key = PrivateKeyDer::from_pem_slice(&pem).ok();
            key.and_then(|key| builder.with_client_auth_cert(chain, key).ok()).ok_or_else(|| {
                Error::Cloud(format!(
                    "there is no client certificate with its unencrypted key in {}",
                    some_paths(&self.identity)
                ))
            })?
        };
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(config)
    }
}

/// Where trusted certificates lie. As in OpenSSL, a named bundle replaces the system's bundle, and a
/// named folder the system's folder.
#[derive(Debug)]
struct Places {
    bundles: Vec<PathBuf>,
    folders: Vec<PathBuf>,
    further: Vec<PathBuf>,
}

struct Trusted {
    certificates: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
}

impl std::fmt::Debug for Trusted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.roots.fmt(f)
    }
}

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

impl Places {
    fn of(variables: &Variables, further: &[PathBuf]) -> Self {
        let bundles = ["CURL_CA_BUNDLE", "SSL_CERT_FILE"].map(|name| variables.get(name));
        let folders = variables.get("SSL_CERT_DIR").into_iter().flat_map(|all| all.split(':'));
        Self {
            bundles: bundles.into_iter().flatten().map(PathBuf::from).collect(),
            folders: folders.map(PathBuf::from).collect(),
            further: further.into(),
        }
    }

    fn load(&self) -> std::io::Result<Trusted> {
        let (folders, named): (Vec<_>, Vec<_>) =
            self.bundles.iter().chain(&self.further).partition(|path| path.is_dir());
        let mut optional: Vec<_> =
            self.folders.iter().chain(folders).flat_map(|folder| files_in(folder)).collect();
        if self.bundles.is_empty() {
            optional.extend(SYSTEM_BUNDLES.iter().map(PathBuf::from).find(|path| path.exists()));
        }
        if self.folders.is_empty() {
            // OpenSSL finds a certificate there by the hash of its name, as in `5ed36f99.0`.
            let is_hashed = |path: &PathBuf| {
                path.extension().and_then(|it| it.to_str()?.parse::<u8>().ok()).is_some()
            };
            optional.extend(files_in(SYSTEM_FOLDER.as_ref()).filter(is_hashed));
        }
        let mut files = named.into_iter().map(fs_err::read).collect::<Result<Vec<_>, _>>()?;
        files.extend(optional.iter().filter(|path| path.is_file()).flat_map(std::fs::read));
        let mut certificates: Vec<_> =
            files.iter().flat_map(|pem| CertificateDer::pem_slice_iter(pem).flatten()).collect();
        certificates.sort_by(|a, b| a[..].cmp(&b[..]));
        certificates.dedup();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        Ok(Trusted { certificates, roots })
    }
}

#[derive(Debug)]
struct Verifier {
    places: Places,
    /// Loaded for the first handshake, so that plain HTTP needs no certificates.
    trusted: OnceLock<Result<Trusted, Arc<std::io::Error>>>,
    trusts_any: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// Whether a certificate that rustls refuses is one of the home-made kinds that curl takes. A
    /// chain is not followed, so there is no constraint of an intermediate CA to evade.
    fn takes_directly(
        &self,
        der: &CertificateDer,
        trusted: &Trusted,
        server: &ServerName,
        now: UnixTime,
    ) -> bool {
        let Some(certificate) = Certificate::parse(der) else { return false };
        let has_name = match ParsedCertificate::try_from(der) {
            Ok(parsed) => verify_server_name(&parsed, server).is_ok(),
            Err(_) if certificate.is_version_1() => false,
            Err(_) => return false,
        };
        let mut authorities = trusted.certificates.iter().filter_map(|it| Certificate::parse(it));
        (has_name || certificate.has_common_name(server))
            && certificate.may_serve(Duration::from_secs(now.as_secs()))
            && (trusted.certificates.contains(der)
                || authorities.any(|it| certificate.is_issued_by(&it, self.algorithms.all)))
    }

    /// Checks the handshake's signature if the certificate has version 1, and otherwise gives `None`.
    fn verify_with_version_1(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Option<Result<HandshakeSignatureValid, rustls::Error>> {
        let certificate = Certificate::parse(der).filter(Certificate::is_version_1)?;
        let mut of_scheme = self.algorithms.mapping.iter().filter(|it| it.0 == signed.scheme);
        Some(match of_scheme.any(|it| certificate.has_signed(message, signed.signature(), it.1)) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer,
        intermediates: &[CertificateDer],
        server: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.trusts_any {
            return Ok(ServerCertVerified::assertion());
        }
        let trusted = self.trusted.get_or_init(|| self.places.load().map_err(Arc::new));
        let trusted = trusted.as_ref().map_err(|error| OtherError(error.clone()))?;
        let verdict = ParsedCertificate::try_from(der).and_then(|parsed| {
            let (roots, all) = (&trusted.roots, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(&parsed, roots, intermediates, now, all)?;
            verify_server_name(&parsed, server)
        });
        match verdict {
            Err(error) if !self.takes_directly(der, trusted, server, now) => Err(error),
            _ => Ok(ServerCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verify_with_version_1(message, der, signed).unwrap_or_else(|| {
            crypto::verify_tls12_signature(message, der, signed, &self.algorithms)
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verify_with_version_1(message, der, signed).unwrap_or_else(|| {
            crypto::verify_tls13_signature(message, der, signed, &self.algorithms)
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
