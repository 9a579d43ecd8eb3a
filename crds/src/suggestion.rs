//! Finds the known name that a misspelled one was probably meant to be.

/// The edit distance takes quadratic time, so longer names are not compared.
const MAX_NAME_BYTES: usize = 256;

/// Returns the candidate with the smallest edit distance to `name`, ignoring case. A candidate is considered only
/// if at most half of it differs, or if one of the two contains the other. The first wins a tie.
pub fn find_nearest<T: AsRef<str>>(name: &str, candidates: impl IntoIterator<Item = T>) -> Option<T> {
    let name = name.to_lowercase();
    let measure_candidate = |candidate: T| {
        let text = candidate.as_ref().to_lowercase();
        if name.len().max(text.len()) > MAX_NAME_BYTES {
            return None;
        }
        let distance = strsim::osa_distance(&name, &text);
        let is_near = 2 * distance <= name.len().max(text.len());
        let is_part = name.len().min(text.len()) >= 3 && (text.contains(&name) || name.contains(&text));
        (is_near || is_part).then_some((distance, candidate))
    };
    let near_candidates = candidates.into_iter().filter_map(measure_candidate);
    let (_, nearest) = near_candidates.min_by_key(|(distance, _)| *distance)?;
    Some(nearest)
}

/// Returns `; did you mean "NAME"?` for the nearest candidate, or an empty string if none is near.
pub fn format_suggestion<T: AsRef<str>>(name: &str, candidates: impl IntoIterator<Item = T>) -> String {
    find_nearest(name, candidates)
        .map(|nearest| format!("; did you mean {:?}?", nearest.as_ref()))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nearest_name_is_found_only_if_it_is_similar() {
        let candidates = [
            "orders",
            "emails",
            "emails-failed",
            "maxSizeBytes",
            "invoice-requests",
        ];
        for (name, expected) in [
            ("emials", Some("emails")),
            ("email", Some("emails")),
            ("emails-faild", Some("emails-failed")),
            ("max-size-bytes", Some("maxSizeBytes")),
            ("invoice", Some("invoice-requests")),
            ("shipping", None),
            ("e", None),
            ("", None),
        ] {
            assert_eq!(find_nearest(name, candidates), expected, "{name}");
        }
    }
}
