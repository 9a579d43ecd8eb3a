//! The TLS client configuration that the sidecar and the operator use to connect to brokers.
//!
//! The server's certificate is always verified. Errors name the keys of the Secret, and never quote a private key.

#![deny(missing_docs)]

mod verifier;

use std::sync::Arc;

use anyhow::{Context as _, ensure};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use self::verifier::BrokerVerifier;

/// Creates the configuration from PEM text. Without `ca`, the system's root certificates verify the server.
/// `identity` is the client's certificate chain and its private key.
///
/// # Errors
/// There is no usable root certificate, or a certificate or the key cannot be parsed.
pub fn create_client_config(
    ca: Option<&str>,
    identity: Option<(&str, &str)>,
) -> anyhow::Result<ClientConfig> {
    let ca_certificates = parse_certificates(ca.unwrap_or_default()).context("ca.crt")?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca {
        Some(_) => ca_certificates.clone(),
        None => rustls_native_certs::load_native_certs().certs,
    });
    ensure!(
        !roots.is_empty(),
        "no CA certificate is available to verify the broker; provide one as ca.crt"
    );
    #[allow(deprecated, reason = "ring builds into a static binary without CMake")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier = BrokerVerifier::new(roots, ca_certificates, provider.clone())?;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let Some((chain, key)) = identity else {
        return Ok(builder.with_no_client_auth());
    };
    // The parser's error is discarded, because it may quote the key.
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
        .ok()
        .context("tls.key contains no PEM private key")?;
    Ok(builder.with_client_auth_cert(parse_certificates(chain).context("tls.crt")?, key)?)
}

fn parse_certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, pem::Error> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).collect()
}
