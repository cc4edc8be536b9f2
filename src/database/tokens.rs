//! Reads the SQL that the configuration supplies, token by token, so that comments and strings are not taken for code.

use std::collections::BTreeSet;

use squawk_lexer::{LiteralKind, TokenKind, tokenize};

fn tokens(sql: &str) -> impl Iterator<Item = (TokenKind, &str)> {
    tokenize(sql).scan(sql, |rest, token| {
        let (text, after) = rest.split_at(token.len as usize);
        *rest = after;
        Some((token.kind, text))
    })
}

/// The keywords and identifiers in a piece of SQL, in order, without their quotes and in lower case.
pub fn identifiers(sql: &str) -> impl Iterator<Item = String> {
    tokens(sql).filter_map(|(kind, text)| match kind {
        TokenKind::Ident => Some(text.to_lowercase()),
        TokenKind::QuotedIdent { .. } => Some(unquote(text, "\"")),
        _ => None,
    })
}

fn unquote(text: &str, quote: &str) -> String {
    let inside = text.split_once(quote).and_then(|(_, rest)| rest.strip_suffix(quote)).unwrap_or(text);
    inside.replace(&quote.repeat(2), quote).to_lowercase()
}

/// The names that a piece of SQL uses. They are not resolved, so anything else of the same name matches too.
pub struct Names {
    identifiers: BTreeSet<String>,
    strings: BTreeSet<String>,
}

impl Names {
    pub fn in_sql(sql: &str) -> Self {
        let strings =
            tokens(sql).filter(|(kind, _)| matches!(kind, TokenKind::Literal { kind: LiteralKind::Str { .. } }));
        Self { identifiers: identifiers(sql).collect(), strings: strings.map(|(_, text)| unquote(text, "'")).collect() }
    }

    /// Whether the SQL has this name and a subquery, without which it cannot read another table.
    pub fn may_read_table(&self, name: &str) -> bool {
        let has_subquery = self.identifiers.contains("from") || self.identifiers.contains("table");
        has_subquery && self.identifiers.contains(&name.to_lowercase())
    }

    /// Whether the SQL has this name, even in a string: `to_jsonb(notes) ->> 'owner_id'` reads the column `owner_id`.
    pub fn may_read_column(&self, name: &str) -> bool {
        let name = name.to_lowercase();
        self.identifiers.contains(&name) || self.strings.contains(&name)
    }
}

/// Writes `values` in place of the parameters `$1`, `$2` and so on, for SQL that cannot have them bound.
pub fn inline_parameters(sql: &str, values: &[&str]) -> String {
    let value_of = |parameter: &str| values.get(parameter[1..].parse::<usize>().ok()?.checked_sub(1)?).copied();
    let written = tokens(sql).map(|(kind, text)| match kind {
        TokenKind::PositionalParam { .. } => value_of(text).unwrap_or(text),
        _ => text,
    });
    written.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_real_parameters_are_inlined() {
        let sql =
            "\"é$1\" = $1 AND b = 'it''s $2' -- isn't $1\n AND /* ' */ c = $2 AND d IN ($$ $1 $$, E'\\' $1', $10)";
        assert_eq!(
            inline_parameters(sql, &["'$2'", "7"]),
            "\"é$1\" = '$2' AND b = 'it''s $2' -- isn't $1\n AND /* ' */ c = 7 AND d IN ($$ $1 $$, E'\\' $1', $10)"
        );
    }

    #[test]
    fn a_table_is_read_only_where_a_subquery_names_it() {
        let names =
            Names::in_sql("kind = 'users' -- isn't teams\n AND id IN (SELECT a FROM Orders, \"Line \"\"items\")");
        let tables = ["orders", "Line \"items", "users", "teams", "order"];
        assert_eq!(tables.map(|table| names.may_read_table(table)), [true, true, false, false, false]);
        assert!(!Names::in_sql("orders > 0").may_read_table("orders"));
    }

    #[test]
    fn a_column_is_read_by_its_whole_name() {
        let names = Names::in_sql("org_id = $1 /* author_id */ OR to_jsonb(notes) ->> 'owner_id' = $1::text");
        let columns = ["org_id", "owner_id", "author_id", "id"];
        assert_eq!(columns.map(|column| names.may_read_column(column)), [true, true, false, false]);
    }
}
