import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["**/*", "!macs_deploy/", "!macs_deploy/**/", "!macs_deploy/workspace/page/*.js"] },
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    rules: {
      eqeqeq: "error",
      "prefer-const": "error",
      // Names and messages are users' text, and must never be read as HTML.
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({ property })),
      ],
    },
  },
];
