//! Refuses a value that was meant to be filled in from a variable. Nothing expands `${NAME}` in a
//! setting, so that text would itself be the secret, and anyone could guess it.

use std::sync::LazyLock;

use regex_automata::meta::Regex;

/// How shells, compose files, Kubernetes, templates and Windows name a variable. A `$` before
/// lower-case letters is left alone within a value, as in the `$filter` of a URL.
const PLACEHOLDER: &str = r"(?x-u)
      \$\{ [[:ascii:]]+ \}
    | \$\( [A-Za-z_] [[:ascii:]]* \)
    | \{\{ [[:ascii:]]+ \}\}
    | (^ | [\x20/:=@]) \$ [A-Z_] [A-Z0-9_]+ ($ | [\x20/:@&?])
    | ^ \$ [a-z0-9]+ (_ [a-z0-9]+)+ $
    | (^ | \x20) % [A-Z_] [A-Z0-9_]+ % $";

/// `way` completes the sentence "Give the value itself, or…".
pub(super) fn check(value: &str, way: &str) -> Result<(), String> {
    static PATTERN: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(PLACEHOLDER).ok());
    let may_have_one = value.contains(['$', '{', '%']);
    if may_have_one && PATTERN.as_ref().is_some_and(|pattern| pattern.is_match(value.trim())) {
        return Err(format!(
            "holds a placeholder such as ${{NAME}}, which is not expanded. Give the value itself, \
             or {way}"
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placeholder_is_refused_and_a_secret_with_such_characters_is_not() {
        for placeholder in [
            "${GH_SECRET}",
            "${secret:-none}",
            " $GH_SECRET ",
            "$gh_secret",
            "$(cat secret.txt)",
            "{{ .Values.secret }}",
            "${{ secrets.HOOK }}",
            "%GH_SECRET%",
            "Bearer $TOKEN",
            "whsec_${KEY}",
            "amqp://user:$PASSWORD@host",
            "https://hooks.example/$HOOK_ID?a=b",
        ] {
            assert!(check(placeholder, "").is_err(), "{placeholder}");
        }
        for real in [
            "pa$$w0rd",
            "$ecret-Größe",
            "$2a$10$N9qo8uLOickgx2ZMRZoMye",
            "x7$AB_9{q}",
            "https://api.example/$batch?$filter=a&n=%C3%A9%20",
            "mongodb://user:p%40SS%AB@host/?authSource=$external",
            r#"{"a":{"b":1}}"#,
        ] {
            assert_eq!(check(real, ""), Ok(()), "{real}");
        }
    }
}
