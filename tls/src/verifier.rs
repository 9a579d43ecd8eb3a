//! Verifies a broker's certificate: by its chain, or by being identical to a certificate in `ca.crt`.
//!
//! `openssl req -x509` marks its self-signed certificate as a CA and gives it no subject alternative name, and
//! webpki refuses both in a server's certificate. An identical certificate needs no issuer, and needs the host's
//! name only if it lists any names. Its validity period and the handshake's signature are always checked.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{VerifierBuilderError, WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

#[derive(Debug)]
pub struct BrokerVerifier {
    chain_verifier: Arc<WebPkiServerVerifier>,
    pinned_certificates: Vec<CertificateDer<'static>>,
}

impl BrokerVerifier {
    pub fn new(
        roots: RootCertStore,
        pinned_certificates: Vec<CertificateDer<'static>>,
        provider: Arc<CryptoProvider>,
    ) -> Result<Self, VerifierBuilderError> {
        Ok(Self {
            chain_verifier: WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build()?,
            pinned_certificates,
        })
    }
}

impl ServerCertVerifier for BrokerVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let result = self.chain_verifier.verify_server_cert(
            end_entity,
            intermediates,
            server_name,
            ocsp_response,
            now,
        );
        let is_pinned = self.pinned_certificates.iter().any(|pinned| pinned == end_entity);
        match &result {
            Err(Error::InvalidCertificate(error)) if is_pinned && is_issuer_or_name_error(error) => {}
            _ => return result,
        }
        match verify_server_name(&ParsedCertificate::try_from(end_entity)?, server_name) {
            Err(Error::InvalidCertificate(CertificateError::NotValidForNameContext {
                presented, ..
            })) if presented.is_empty() => {}
            name_result => name_result?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chain_verifier
            .verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chain_verifier
            .verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chain_verifier.supported_verify_schemes()
    }
}

/// webpki reports each of these errors only after it has accepted the validity period.
fn is_issuer_or_name_error(error: &CertificateError) -> bool {
    match error {
        CertificateError::UnknownIssuer | CertificateError::NotValidForNameContext { .. } => true,
        CertificateError::Other(other) => {
            matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd};

    use super::*;

    const CA: IsCa = IsCa::Ca(BasicConstraints::Unconstrained);
    const DAYS_UNTIL_2030: u64 = 60 * 365;

    /// The certificate is valid from 2020 to 2040.
    fn create_params(common_name: &str, hosts: &[&str], is_ca: IsCa) -> CertificateParams {
        let mut params =
            CertificateParams::new(Vec::from_iter(hosts.iter().map(ToString::to_string))).unwrap();
        params.distinguished_name.push(DnType::CommonName, common_name);
        params.is_ca = is_ca;
        params.not_before = date_time_ymd(2020, 1, 1);
        params.not_after = date_time_ymd(2040, 1, 1);
        params
    }

    fn create_self_signed(hosts: &[&str], is_ca: IsCa) -> CertifiedIssuer<'static, KeyPair> {
        CertifiedIssuer::self_signed(
            create_params("self-signed", hosts, is_ca),
            KeyPair::generate().unwrap(),
        )
        .unwrap()
    }

    /// Verifies `presented` for the host `broker`, `day_count` days after 1970.
    fn verify(
        ca: &CertificateDer<'static>,
        presented: &CertificateDer<'_>,
        day_count: u64,
    ) -> Result<(), Error> {
        let mut roots = RootCertStore::empty();
        roots.add(ca.clone()).unwrap();
        #[allow(deprecated, reason = "the programs use ring")]
        let provider = rustls::crypto::ring::default_provider();
        let verifier = BrokerVerifier::new(roots, vec![ca.clone()], provider.into()).unwrap();
        let now = UnixTime::since_unix_epoch(Duration::from_secs(day_count * 86_400));
        verifier.verify_server_cert(presented, &[], &"broker".try_into().unwrap(), &[], now)?;
        Ok(())
    }

    #[test]
    fn identical_certificate_is_trusted_within_its_names_and_validity_period() {
        for is_ca in [CA, IsCa::NoCa] {
            for (hosts, day_count, is_trusted) in [
                (&["broker"][..], DAYS_UNTIL_2030, true),
                (&[], DAYS_UNTIL_2030, true),
                (&["other"], DAYS_UNTIL_2030, false),
                (&["127.0.0.1"], DAYS_UNTIL_2030, false),
                (&[], 40 * 365, false),
                (&[], 80 * 365, false),
            ] {
                let certificate = create_self_signed(hosts, is_ca);
                let result = verify(certificate.der(), certificate.der(), day_count);
                assert_eq!(
                    result.is_ok(),
                    is_trusted,
                    "{is_ca:?} {hosts:?} {day_count}: {result:?}"
                );
            }
        }
    }

    #[test]
    fn other_certificate_with_same_subject_is_refused() {
        for is_ca in [CA, IsCa::NoCa] {
            let [trusted, other] = [(); 2].map(|()| create_self_signed(&["broker"], is_ca));
            assert!(verify(trusted.der(), other.der(), DAYS_UNTIL_2030).is_err());
        }
    }

    #[test]
    fn issued_certificate_needs_host_name_unless_it_is_pinned() {
        let authority = create_self_signed(&[], CA);
        let issue_certificate = |hosts| {
            let params = create_params("broker", hosts, IsCa::NoCa);
            params
                .signed_by(&KeyPair::generate().unwrap(), &authority)
                .unwrap()
        };
        let named = issue_certificate(&["broker"]);
        let unnamed = issue_certificate(&[]);
        assert_eq!(verify(authority.der(), named.der(), DAYS_UNTIL_2030), Ok(()));
        assert!(verify(authority.der(), unnamed.der(), DAYS_UNTIL_2030).is_err());
        assert_eq!(verify(unnamed.der(), unnamed.der(), DAYS_UNTIL_2030), Ok(()));
        assert!(verify(unnamed.der(), unnamed.der(), 80 * 365).is_err());
    }
}
