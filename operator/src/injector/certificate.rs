//! Issues the webhook's self-signed certificates and computes their renewal schedule. No I/O and no clock.
//!
//! A new certificate is in the CA bundle before any replica serves it, and the old one stays in the bundle
//! after the last replica has stopped serving it. Replicas therefore need not switch at the same time.

use std::time::Duration;

use queueside_config::SecretString;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};
use serde::{Deserialize, Serialize};

const SECONDS_PER_DAY: u64 = 24 * 60 * 60;

/// The time for a change to reach every replica and API server.
const PROPAGATION_SECONDS: u64 = 15;

/// One entry of `certificates.json`. Times are in seconds since the Unix epoch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Certificate {
    /// The subject alternative names.
    pub hosts: Vec<String>,
    /// The certificate in PEM format.
    pub pem: String,
    /// The private key in PEM format.
    pub key: SecretString,
    /// When a successor is issued.
    pub renew_at: u64,
    /// When replicas switch to the successor.
    pub serve_until: u64,
    /// When the certificate is removed from the CA bundle.
    pub trust_until: u64,
}

impl Certificate {
    fn issue(hosts: &[String], now: u64) -> Result<Self, rcgen::Error> {
        let trust_until = now + 365 * SECONDS_PER_DAY;
        let to_date_time = |seconds| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(seconds);
        let mut params = CertificateParams::new(hosts)?;
        params
            .distinguished_name
            .push(DnType::CommonName, format!("queueside injector {now}"));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // The API server's clock may be behind the operator's.
        params.not_before = to_date_time(now.saturating_sub(SECONDS_PER_DAY));
        params.not_after = to_date_time(trust_until);
        let key = KeyPair::generate()?;
        Ok(Self {
            hosts: hosts.to_vec(),
            pem: params.self_signed(&key)?.pem(),
            key: SecretString(key.serialize_pem()),
            renew_at: now + 240 * SECONDS_PER_DAY,
            serve_until: now + 241 * SECONDS_PER_DAY,
            trust_until,
        })
    }

    /// Returns a copy whose schedule replaces it as early as `PROPAGATION_SECONDS` allows.
    pub fn to_retired(&self, now: u64) -> Self {
        Self {
            renew_at: self.renew_at.min(now),
            serve_until: self.serve_until.min(now + PROPAGATION_SECONDS),
            trust_until: self.trust_until.min(now + 2 * PROPAGATION_SECONDS),
            ..self.clone()
        }
    }
}

/// Returns the certificates to trust at `now`, oldest first. Issues one if all are due for renewal.
pub fn renew_certificates(
    certificates: &[Certificate],
    hosts: &[String],
    now: u64,
) -> Result<Vec<Certificate>, rcgen::Error> {
    let mut trusted_certificates: Vec<_> = certificates
        .iter()
        .filter(|certificate| certificate.hosts == hosts && now < certificate.trust_until)
        .cloned()
        .collect();
    if trusted_certificates
        .iter()
        .all(|certificate| certificate.renew_at <= now)
    {
        for certificate in &mut trusted_certificates {
            // If no replica ran at `renew_at`, `serve_until` may have passed before the successor is trusted.
            certificate.serve_until = certificate
                .serve_until
                .max(now + PROPAGATION_SECONDS)
                .min(certificate.trust_until);
        }
        trusted_certificates.push(Certificate::issue(hosts, now)?);
    }
    Ok(trusted_certificates)
}

/// Returns the oldest certificate whose `serve_until` is after `now`.
pub fn select_serving_certificate(certificates: &[Certificate], now: u64) -> Option<&Certificate> {
    certificates
        .iter()
        .find(|certificate| now < certificate.serve_until)
}

/// Concatenates `certificates` in PEM format.
pub fn build_ca_bundle(certificates: &[Certificate]) -> String {
    certificates
        .iter()
        .map(|certificate| certificate.pem.as_str())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: u64 = 1_800_000_000;

    fn create_hosts() -> Vec<String> {
        vec!["queueside-injector.queueside.svc".into()]
    }

    #[test]
    fn served_certificate_is_trusted_an_hour_before_and_after_it_is_served() {
        let mut certificates = renew_certificates(&[], &create_hosts(), START).unwrap();
        let mut served = vec![certificates[0].pem.clone()];
        for now in (START..START + 3 * 365 * SECONDS_PER_DAY).step_by(3600) {
            let before = build_ca_bundle(&certificates);
            certificates = renew_certificates(&certificates, &create_hosts(), now).unwrap();
            let current = select_serving_certificate(&certificates, now).unwrap();
            assert!(before.contains(&current.pem) && now + 100 * SECONDS_PER_DAY < current.trust_until);
            assert!(
                build_ca_bundle(&certificates).contains(served.last().unwrap()) && certificates.len() <= 2
            );
            served.push(current.pem.clone());
            served.dedup();
        }
        assert_eq!(served.len(), 5);
    }

    #[test]
    fn retired_certificate_is_replaced_and_then_removed_from_bundle() {
        let old = Certificate::issue(&create_hosts(), START).unwrap();
        let both = renew_certificates(&[old.to_retired(START)], &create_hosts(), START).unwrap();
        assert_eq!(select_serving_certificate(&both, START).unwrap().pem, old.pem);
        assert_eq!(
            select_serving_certificate(&both, START + PROPAGATION_SECONDS),
            Some(&both[1])
        );
        assert_eq!(
            renew_certificates(&both, &create_hosts(), START + PROPAGATION_SECONDS).unwrap(),
            both
        );
        assert_eq!(
            renew_certificates(&both, &create_hosts(), START + 2 * PROPAGATION_SECONDS).unwrap(),
            both[1..]
        );
    }

    #[test]
    fn late_renewal_keeps_serving_old_certificate_until_successor_is_trusted() {
        let first = renew_certificates(&[], &create_hosts(), START).unwrap();
        let late = START + 300 * SECONDS_PER_DAY;
        assert_eq!(
            select_serving_certificate(&renew_certificates(&first, &create_hosts(), late).unwrap(), late)
                .unwrap()
                .pem,
            first[0].pem
        );
    }

    #[test]
    fn expired_or_wrong_host_certificate_is_replaced_immediately() {
        let first = renew_certificates(&[], &create_hosts(), START).unwrap();
        for (hosts, now) in [
            (create_hosts(), START + 365 * SECONDS_PER_DAY),
            (vec!["other.svc".into()], START),
        ] {
            let next = renew_certificates(&first, &hosts, now).unwrap();
            assert!(next.len() == 1 && next[0].pem != first[0].pem);
        }
    }
}
