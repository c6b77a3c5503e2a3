#!/usr/bin/env bash
# Makes JSON Schemas in .grafana-schema/ from Grafana's own TypeScript types. Needs npm.
set -euo pipefail
folder="$(dirname "$0")/../.grafana-schema"
mkdir -p "$folder" && cd "$folder"
[ -e done ] && exit
npm install --silent --no-save --ignore-scripts --prefix . @grafana/schema@13.2.3 ts-json-schema-generator@2.4.0
types=node_modules/@grafana/schema/dist/types/raw
generate() { node_modules/.bin/ts-json-schema-generator --no-type-check -p "$1" -t "$2" -o "$3.json"; }
generate "$types/dashboard/x/*types.gen.d.ts" Dashboard dashboard
for panel in timeseries heatmap stat table; do
    generate "$types/composable/$panel/panelcfg/x/types.gen.d.ts" '*' "$panel"
done
rm -r node_modules
touch done
