//! Compares column names across naming styles.

use std::collections::BTreeSet;

/// The name in lower case and without underscores, so that `tenantId`, `tenant_id` and `TenantID` are equal.
pub fn plain(name: &str) -> String {
    name.to_lowercase().replace('_', "")
}

/// Whether two names are the same words. One may run words together, as `accountid` does, but they may not divide
/// them differently: `account_sid` is not `accounts_id`.
pub fn is_same_name(one: &str, other: &str) -> bool {
    plain(one) == plain(other) && {
        let (one, other) = (word_starts(one), word_starts(other));
        one.is_subset(&other) || other.is_subset(&one)
    }
}

/// Where each word but the first begins, counted without underscores.
fn word_starts(name: &str) -> BTreeSet<usize> {
    let (mut starts, mut letters) = (BTreeSet::new(), 0);
    for (before, letter) in name.chars().zip(name.chars().skip(1)) {
        letters += usize::from(before != '_');
        if letter != '_' && (before == '_' || (letter.is_uppercase() && !before.is_uppercase())) {
            starts.insert(letters);
        }
    }
    starts.remove(&0);
    starts
}

#[cfg(test)]
mod tests {
    use super::is_same_name;

    #[test]
    fn names_are_the_same_in_any_style_unless_their_words_differ() {
        for name in ["accounts_id", "accountsId", "AccountsID", "ACCOUNTS_ID", "accountsid", "_accounts_id"] {
            assert!(is_same_name(name, "accounts_id"), "{name}");
        }
        for name in ["account_sid", "accountSid", "AccountSID", "account_id"] {
            assert!(!is_same_name(name, "accounts_id"), "{name}");
        }
    }
}
